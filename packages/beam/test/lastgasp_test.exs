defmodule LastgaspTest do
  use ExUnit.Case, async: true
  doctest Lastgasp

  test "a snapshot has the notes, and is listed first" do
    Lastgasp.annotate("not text", {:ok, [1.5]})
    Lastgasp.annotate(:number, 42)
    Lastgasp.annotate("", <<255>>)
    :lastgasp.breadcrumb([~c"deep ", ["list"]])
    :lastgasp.breadcrumb({:a, [:tuple | :improper]})
    assert {:ok, _} = Lastgasp.snapshot(:first)
    assert {:ok, path} = Lastgasp.snapshot("stuck?")

    assert [%{path: ^path, kind: "snapshot", crashed: false} = report, _] = Lastgasp.reports()
    assert report.message =~ "stuck?"
    assert report.head =~ ~r/\ASnapshot of beam.*lastgasp_test.exs/s
    summary = File.read!("#{path}/summary.txt")

    for note <- ["{:ok, [1.5]}", ~r/number +42/, "deep list", "{a,[tuple|improper]}"],
        do: assert(summary =~ note)
  end

  test "platforms are named as the archives name them" do
    for {triple, platform} <- [
          {~c"x86_64-pc-linux-gnu", {~c"x86_64", ~c"linux-gnu"}},
          {~c"x86_64-suse-linux", {~c"x86_64", ~c"linux-gnu"}},
          {~c"aarch64-alpine-linux-musl", {~c"aarch64", ~c"linux-musl"}},
          {~c"aarch64-apple-darwin23.1.0", {~c"aarch64", ~c"apple-darwin"}}
        ],
        do: assert(:lastgasp_library.platform(triple) == {:ok, platform})

    for triple <- ~w(win32 amd64-portbld-freebsd14.0 arm-unknown-linux-gnueabihf)c,
        do: assert({:error, _} = :lastgasp_library.platform(triple))
  end
end
