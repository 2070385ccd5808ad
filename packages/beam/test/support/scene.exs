defmodule Scene do
  @moduledoc "Real VMs and build tools, each in a scratch directory and under a deadline."
  import ExUnit.Assertions

  @support __DIR__
  @shared Path.join(System.tmp_dir!(), "lastgasp-beam-#{System.pid()}")
  @archive System.fetch_env!("LASTGASP_ARCHIVE")

  def support(name), do: Path.join(@support, name)
  def repository, do: Path.expand("../../../..", @support)
  def archive, do: @archive
  def package, do: "#{@shared}/lastgasp-beam-#{Application.spec(:lastgasp, :vsn)}.tar.gz"

  def prepare do
    File.mkdir_p!("#{@shared}/bin")
    System.at_exit(fn _ -> File.rm_rf!(@shared) end)

    for dir <- String.split(System.fetch_env!("PATH"), ":"),
        program <- Path.wildcard("#{dir}/*"),
        Path.basename(program) != "cargo",
        do: File.ln_s(program, "#{@shared}/bin/#{Path.basename(program)}")

    headers = "-I#{:code.root_dir()}/usr/include"
    run!(@shared, ~w(cc -g -shared -fPIC -o faulty.so) ++ [headers, support("faulty.c")])
    run!(@shared, ["erlc", support("faulty.erl")])
    run!(@shared, ["#{repository()}/scripts/build-beam-package", @shared, @archive])
  end

  def scratch do
    dir = "#{@shared}/#{System.unique_integer([:positive])}"
    File.mkdir!(dir)
    dir
  end

  def write(dir, files) do
    for {name, text} <- files do
      File.mkdir_p!(Path.dirname("#{dir}/#{name}"))
      File.write!("#{dir}/#{name}", text)
    end
  end

  @doc "Cargo is not on PATH, and reports go to `dir/state/lastgasp`."
  def run(dir, command, env \\ []) do
    unset = ~w(LASTGASP_DIR LASTGASP_ARCHIVE MIX_BUILD_PATH MIX_ENV)a

    usual = [
      PATH: "#{@shared}/bin",
      PWD: dir,
      XDG_STATE_HOME: "#{dir}/state",
      REBAR_CACHE_DIR: "#{dir}/cache",
      FAULTY_LIBRARY: "#{@shared}/faulty"
    ]

    env = Keyword.merge(Enum.map(unset, &{&1, nil}) ++ usual, env)
    env = for {name, value} <- env, do: {to_string(name), value}
    limited = ["-c", ~s(ulimit -c 0; exec timeout -k 5 550 "$@" </dev/null), "sh" | command]
    System.cmd("sh", limited, cd: dir, env: env, stderr_to_stdout: true)
  end

  def run!(dir, command, env \\ []) do
    {output, status} = run(dir, command, env)
    assert status == 0, output
    output
  end

  @doc "A VM that evaluates `before`, starts the package with `settings`, and evaluates `code`."
  def erl(dir, code, options \\ []) do
    settings = :io_lib.format("~w", [[lastgasp: options[:settings] || []]])

    script = """
    {ok, [App]} = file:consult("#{repository()}/packages/beam/src/lastgasp.app.src"),
    ok = application:load(App),
    #{options[:before] || "ok"}, application:set_env(#{settings}, [{persistent, true}]),
    ok = application:start(lastgasp), #{code}, logger_std_h:filesync(default), halt().
    """

    paths = ["-pa", @shared, Application.app_dir(:lastgasp, "ebin")]
    run(dir, ["erl", "-noshell", "-eval", script | paths], options[:env] || [])
  end

  def reports(dir), do: Path.wildcard("#{dir}/*Z-*")

  @doc "The summary of the one report in `dir`."
  def summary(dir) do
    assert [report] = reports(dir)
    File.read!("#{report}/summary.txt")
  end

  def count(text, part), do: length(String.split(text, part)) - 1
end
