defmodule NodeTest do
  use ExUnit.Case, async: true
  import Scene

  setup do
    dir = scratch()
    %{dir: dir, default: "#{dir}/state/lastgasp"}
  end

  test "nodes that start together log each crash once, and a loop is said", %{dir: dir} do
    outputs = for _ <- 1..3, do: elem(erl(dir, "faulty:crash()"), 0)
    assert Enum.map(outputs, &count(&1, "an earlier run crashed")) == [0, 1, 1]

    nodes = for _ <- 1..3, do: Task.async(fn -> erl(dir, "ok") end)
    output = nodes |> Task.await_many(:infinity) |> Enum.map_join(&elem(&1, 0))
    assert count(output, "Segmentation fault") == 1
    assert output =~ "crash loop: 3 crashes in the last 15 minutes"
    assert output =~ "Report: #{List.last(reports("#{dir}/state/lastgasp"))}"
  end

  test "in the default directory, another project's crash is left to it", %{dir: dir} do
    assert {_, 139} = erl(dir, "faulty:crash()")
    assert {"", 0} = erl(scratch(), "ok", env: [XDG_STATE_HOME: "#{dir}/state"])
    assert elem(erl(dir, "ok"), 0) =~ "an earlier run crashed"
  end

  test "the environment wins, and a bad setting costs only itself", %{dir: dir} do
    settings = [dir: "#{dir}/unused", deadline: :soon, max_report: 3, scrub_stacks: true]
    env = [LASTGASP_DIR: "#{dir}/chosen"]

    assert {output, 139} =
             erl(dir, "logger_std_h:filesync(default), faulty:crash()",
               settings: settings,
               env: env
             )

    assert output =~ ~s(the setting deadline is ignored: "soon" is not a time)
    assert output =~ "the setting max_report is ignored: there is no such setting"
    assert summary("#{dir}/chosen") =~ "faulty.c:6"
    refute File.exists?("#{dir}/unused")
  end

  test "an unusable directory is named, and the default takes its place", context do
    code = "{ok, _} = lastgasp:snapshot(now)"
    assert {output, 0} = erl(context.dir, code, settings: [dir: "/dev/null/crashes"])
    assert output =~ "cannot keep reports in /dev/null/crashes"
    assert summary(context.default) =~ "Snapshot"
  end

  test "disabled, it does nothing", %{dir: dir, default: default} do
    code =
      "ok = lastgasp:annotate(a, b), [] = lastgasp:reports(), {error, _} = lastgasp:snapshot(a)"

    assert {"", 0} = erl(dir, code, settings: [disable: true])
    assert {"", 0} = erl(dir, code, env: [LASTGASP_DISABLE: "Yes"])
    refute File.exists?(default)

    assert {_, 139} =
             erl(dir, "faulty:crash()", settings: [disable: true], env: [LASTGASP_DISABLE: "0"])

    assert [_] = reports(default)
  end

  for others <- [0, 500] do
    test "listed metadata is kept without secrets, among #{others} other keys", context do
      code = ~S"""
      [put(N, N) || N <- Others],
      logger:set_process_metadata(maps:from_list([{list_to_atom([$k, N]), N} || N <- Others])),
      logger:update_process_metadata(#{
        requestId => <<"caf", 233/utf8, 27, "[2J">>, user => {id, 42}, path => "/cart",
        auth => <<"Bearer pa\"ss-w0rd">>, card => <<"unlisted">>,
        long => <<(binary:copy(<<"x">>, 248))/binary, "pa\"ss-w0rd">>}),
      faulty:crash()
      """

      options = [
        before: "Others = lists:seq(1, #{unquote(others)})",
        settings: [logger_metadata: ~w(requestId user path auth long absent)a],
        env: [API_TOKEN: ~s(pa"ss-w0rd)]
      ]

      assert {_, 139} = erl(context.dir, code, options)
      summary = summary(context.default)

      for pair <- ["requestId=café", "user={id, 42}", "path=/cart", "auth=Bearer ***", "long=xx"],
          do: assert(summary =~ pair)

      refute summary =~ ~r/unlisted|absent|\e/
      [report] = reports(context.default)
      for file <- Path.wildcard("#{report}/*"), do: refute(File.read!(file) =~ "ss-w0")
    end
  end

  test "it survives a restart and a reload of its module", %{dir: dir, default: default} do
    code = """
    ok = application:stop(lastgasp), ok = application:start(lastgasp),
    {module, _} = code:load_file(lastgasp_nif), code:purge(lastgasp_nif),
    code:delete(lastgasp_nif), code:purge(lastgasp_nif),
    lastgasp:annotate(since, reload), [] = lastgasp:reports(), logger_std_h:filesync(default),
    faulty:crash()
    """

    assert {output, 139} = erl(dir, code, settings: [max_reports: 5])
    refute output =~ "WARNING"
    assert summary(default) =~ ~r/since +reload/
  end

  describe "beside another copy of lastgasp" do
    @crash """
    ok = crashy:ping(), lastgasp:annotate(from, package),
    logger:set_process_metadata(\#{user => ann}), logger_std_h:filesync(default),
    crashy:die(null_write, dirty_cpu)
    """

    for first <- [:package, :nif, :preloaded_file, :preloaded_copy] do
      test "with #{first} first there is one report, logged once", %{dir: dir} = context do
        {:ok, library} = :lastgasp_library.find()
        File.cp!(library, "#{dir}/liblastgasp_plugin.so")
        settings = [dir: "#{dir}/chosen", logger_metadata: [:user]]

        options =
          case unquote(first) do
            :package -> []
            :nif -> [before: "crashy:ping()"]
            :preloaded_file -> [env: [LD_PRELOAD: to_string(library)]]
            :preloaded_copy -> [env: [LD_PRELOAD: "#{dir}/liblastgasp_plugin.so"]]
          end

        assert {output, 139} = erl(dir, @crash, [settings: settings] ++ options)
        assert output =~ "Set LASTGASP_DIR in the VM's environment" == (options != [])
        summary = summary(if options == [], do: "#{dir}/chosen", else: context.default)

        for note <- [~r/from +package/, ~r/example +crashy/, "user=ann"],
            do: assert(summary =~ note)

        restarts = for _ <- 1..2, do: elem(erl(dir, "ok", [settings: settings] ++ options), 0)
        assert Enum.map(restarts, &count(&1, "Segmentation fault")) == [1, 0]
      end
    end
  end
end
