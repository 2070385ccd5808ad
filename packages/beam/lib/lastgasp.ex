defmodule Lastgasp do
  @moduledoc """
  Crash reports for the VM and every NIF in it.

  Depending on the package is enough. When the VM dies in native code, it leaves a report with the
  native and Elixir frames, and the next start logs it. The functions here add to reports and
  list them. Where lastgasp is disabled or has no library, they do nothing.

      config :lastgasp,
        dir: "/var/lib/my_app/crashes",
        logger_metadata: [:request_id]

  Each key is a `LASTGASP_*` variable's name, in lower case and without the prefix. The variable
  wins.

  Each report that is logged also emits the `:telemetry` event `[:lastgasp, :report]`, if that
  library is present. Its measurements are `%{count: 1}`, and its metadata is a `t:report/0`.
  """

  @typedoc """
  A report on disk.

    * `:path` - the directory with `summary.txt`, `report.json` and `crash.dmp`
    * `:kind`, `:message`, `:signature`, `:time` - strings, as in `report.json`
    * `:head` - the first paragraph of the summary
    * `:crashed` - `false` for a snapshot or a hang, and while the process still runs
    * `:crash_loop` - on the newest of three or more crashes in the last 15 minutes, their
      number; otherwise `false`
  """
  @type report :: :lastgasp.report()

  @doc """
  Sets a value for reports to show. It belongs to the whole VM, and the last of each key stays.

  The first 64 keys are kept. A key is cut at 64 bytes and a value at 256. A term that is not text
  is inspected.

      iex> Lastgasp.annotate(:tenant, "acme")
      :ok
  """
  @spec annotate(term(), term()) :: :ok
  def annotate(key, value), do: :lastgasp.annotate(text(key), text(value))

  @doc """
  Adds a line, with the time, to the trail that reports show.

  The last 64 are kept, each cut at 256 bytes.

      iex> Lastgasp.breadcrumb("opening index")
      :ok
  """
  @spec breadcrumb(term()) :: :ok
  def breadcrumb(message), do: :lastgasp.breadcrumb(text(message))

  @doc """
  Writes a full report of the running VM, and returns its directory.

  The VM pauses while its stacks are read, and the caller waits for the whole report.
  """
  @spec snapshot(term()) :: {:ok, binary()} | {:error, String.t()}
  def snapshot(reason), do: :lastgasp.snapshot(text(reason))

  @doc "The reports in this VM's directory, newest first."
  @spec reports() :: [report()]
  defdelegate reports(), to: :lastgasp

  defp text(term) when is_binary(term) or is_atom(term), do: term

  defp text(term) do
    IO.chardata_to_string(term)
  rescue
    _ -> inspect(term, printable_limit: 256)
  end
end
