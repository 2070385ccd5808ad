# `cargo test --test beam_package`, at the repository's root, runs these with all that they need.
Code.require_file("support/scene.exs", __DIR__)
Scene.prepare()
ExUnit.start(exclude: [:rebar3, :cargo], timeout: 600_000)
