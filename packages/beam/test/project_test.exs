defmodule ProjectTest do
  use ExUnit.Case, async: true
  import Scene

  test "a Mix release with a C NIF reports its crash, and tells of it once" do
    dir = mix_project(~s(path: "lastgasp"))
    unpack(dir)
    output = run!(dir, ~w(mix release), MIX_ENV: "prod")
    refute output =~ "warning"
    File.rm_rf!("#{dir}/lastgasp")

    start = fn function ->
      start = ~w(_build/prod/rel/shop/bin/shop start)

      run(dir, start,
        RELEASE_DISTRIBUTION: "none",
        ERL_ZFLAGS: "-s Elixir.Shop #{function} -s init stop"
      )
    end

    assert {_, 139} = start.("check_out")
    summary = summary("#{dir}/crashes")

    for part <- ["faulty.c:6", "Shop.check_out/0", "request_id=r-17", "%{items: 2}", "paying €5"],
        do: assert(summary =~ part)

    refute summary =~ "unlisted"

    [report] = reports("#{dir}/crashes")
    assert {output, 0} = start.("await_news")
    assert count(output, "[error] lastgasp: an earlier run crashed.\nSegmentation fault") == 1
    assert count(output, "Report: #{report}") == 1
    assert count(output, "tracker: #{report}") == 1
    assert count(output, ~s(event: {[:lastgasp, :report], %{count: 1}, "segfault", false})) == 1
    assert {"", 0} = start.("await_news")
  end

  test "without a library it builds and warns once, until an archive is named" do
    dir = mix_project(~s(path: "lastgasp"))
    unpack(dir)
    File.rm_rf!("#{dir}/lastgasp/priv")
    code = "{:error, _} = Lastgasp.snapshot(:a); [] = Lastgasp.reports(); Lastgasp.breadcrumb(:a)"
    output = run!(dir, ["mix", "run", "-e", code])
    assert count(output, "lastgasp: no crash reports") == 1
    assert output =~ "Cargo is not on PATH"
    refute run!(dir, ~w(mix compile)) =~ "no crash reports"

    File.cp!(archive(), "#{dir}/#{Path.basename(archive())}")
    run!(dir, ~w(mix compile), LASTGASP_ARCHIVE: Path.basename(archive()))
    assert_reported(dir, ~w[mix run -e Shop.check_out()])
  end

  test "LASTGASP_ARCHIVE is an archive or a directory, and a wrong one is named" do
    dir = scratch()
    run!(dir, ["tar", "-xf", archive()])
    [unpacked] = File.ls!(dir)
    write(dir, "text.tar.gz": "not an archive", "empty/file": "")
    library = File.read!("#{dir}/#{unpacked}/liblastgasp_plugin.so")
    write(dir, "cut/liblastgasp_plugin.so": binary_part(library, 0, 100_000))

    for {archive, warning} <- [
          {unpacked, nil},
          {Path.dirname(archive()), nil},
          {"cut", "is cut short"},
          {"absent", "absent does not exist"},
          {"empty", "holds neither liblastgasp_plugin.so nor lastgasp-"},
          {"text.tar.gz", "text.tar.gz: "},
          {package(), "it is for another machine or version"}
        ] do
      priv = scratch()
      code = ~s[lastgasp_build:install("#{File.cwd!()}", "#{priv}")]
      assert {output, 0} = erl(dir, code, env: [LASTGASP_ARCHIVE: archive])
      assert Enum.empty?(Path.wildcard("#{priv}/installed/*/*.so")) == (warning != nil)
      assert if(warning, do: output =~ warning, else: output == ""), output
    end
  end

  @tag :rebar3
  test "a rebar3 release reports its crash, and logs it once" do
    dir = rebar3_project("lastgasp")
    unpack("#{dir}/_checkouts")
    refute run!(dir, ~w(rebar3 as prod release)) =~ ~r/lastgasp:|Warning:/

    assert_reported(dir, rebar3_release("-s faulty crash"))
    restarts = for _ <- 1..2, do: run!(dir, rebar3_release("-s erlang halt"))
    assert Enum.map(restarts, &count(&1, "Segmentation fault")) == [1, 0]
  end

  @tag :rebar3
  test "Mix can build it with rebar3, as it does for an Erlang library's dependency" do
    dir = mix_project(~s(path: "lastgasp"))
    File.mkdir!("#{dir}/lastgasp")

    run!(
      repository(),
      ~w(cp -a --parents rebar.config erlang_src packages/beam/src #{dir}/lastgasp)
    )

    File.write!(
      "#{dir}/lib/shop.ex",
      String.replace(File.read!(support("shop.ex")), "Lastgasp.", ":lastgasp.")
    )

    env = [MIX_REBAR3: System.find_executable("rebar3"), LASTGASP_ARCHIVE: archive()]
    run!(dir, ~w(mix compile), env)
    assert {_, 139} = run(dir, ~w[mix run -e Shop.check_out()], env)
    assert summary("#{dir}/crashes") =~ "faulty.c:6"
  end

  @tag :cargo
  test "from a git URL, both tools build the library with Cargo" do
    origin = scratch()
    copy = ~s(git ls-files -zco --exclude-standard | tar -c --null -T - | tar -xC "$0")
    run!(repository(), ["sh", "-c", copy, origin])

    for command <- ["init -b main", "add .", "-c user.name=a -c user.email=a@b commit -m all"],
        do: run!(origin, ["git" | String.split(command)])

    with_cargo = [PATH: System.fetch_env!("PATH")]
    dir = mix_project(~s(git: "file://#{origin}", subdir: "packages/beam"))
    refute run!(dir, ~w(mix do deps.get + compile), with_cargo) =~ "lastgasp: "
    assert_reported(dir, ~w[mix run -e Shop.check_out()])

    source = ~s({git, "file://#{origin}", {branch, "main"}})
    dir = rebar3_project("{lastgasp, #{source}}")
    refute run!(dir, ~w(rebar3 as prod release), with_cargo) =~ "lastgasp: "
    assert_reported(dir, rebar3_release("-s faulty crash"))
  end

  # Its start script garbles arguments.
  defp rebar3_release(flags),
    do: ["env", "ERL_ZFLAGS=-noshell #{flags}", "_build/prod/rel/shop/bin/shop"]

  defp assert_reported(dir, command) do
    assert {_, 139} = run(dir, command)
    assert summary("#{dir}/crashes") =~ ~r/faulty.c:6.*faulty:crash\/0/s
  end

  defp unpack(dir) do
    File.mkdir_p!(dir)
    run!(dir, ["tar", "-xf", package()])
  end

  defp mix_project(source) do
    dir = scratch()

    write(dir,
      "src/faulty.erl": File.read!(support("faulty.erl")),
      "lib/shop.ex": File.read!(support("shop.ex")),
      "config/runtime.exs": """
      import Config
      config :lastgasp, dir: "#{dir}/crashes", logger_metadata: [:request_id]
      """,
      "mix.exs": """
      defmodule Shop.MixProject do
        use Mix.Project
        def application, do: [mod: {Shop, []}, extra_applications: [:logger]]

        def project do
          [app: :shop, version: "1.0.0", deps: [{:lastgasp, #{source}}],
           releases: [shop: [include_erts: false]]]
        end
      end
      """
    )

    dir
  end

  defp rebar3_project(dependency) do
    dir = scratch()

    write(dir,
      "src/faulty.erl": File.read!(support("faulty.erl")),
      "src/shop.app.src": """
      {application, shop, [{description, "A shop"}, {vsn, "1"}, {applications, [kernel, stdlib, lastgasp]}]}.
      """,
      "config/sys.config": ~s([{lastgasp, [{dir, "#{dir}/crashes"}]}].\n),
      "config/vm.args": "",
      "rebar.config": """
      {deps, [#{dependency}]}.
      {relx, [{release, {shop, "1"}, [shop]}, {dev_mode, false}, {include_erts, false},
              {extended_start_script, false}]}.
      """
    )

    dir
  end
end
