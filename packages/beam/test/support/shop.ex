defmodule Shop do
  @moduledoc "An application that sets up its error tracker as it starts, as real ones do."
  use Application

  def start(_type, _arguments) do
    :logger.add_handler(:tracker, __MODULE__, %{level: :error})
    :telemetry.attach(&IO.puts("event: #{inspect({&1, &2, &3.kind, &3.crash_loop})}"))
    Supervisor.start_link([], strategy: :one_for_one)
  end

  def log(%{meta: metadata}, _config), do: IO.puts("tracker: #{metadata[:lastgasp_report]}")

  def check_out do
    Logger.metadata(request_id: "r-17", card: "4111-unlisted")
    Lastgasp.annotate(:cart, %{items: 2})
    Lastgasp.breadcrumb(["paying ", "€5"])
    {:paid, :faulty.crash()}
  end

  def await_news do
    for {_, pid, _, _} <- Supervisor.which_children(supervisor()), is_pid(pid) do
      monitor = Process.monitor(pid)
      receive do: ({:DOWN, ^monitor, _, _, _} -> :ok)
    end
  end

  defp supervisor do
    master = :application_controller.get_master(:lastgasp)
    elem(:application_master.get_child(master), 0)
  end
end

defmodule :telemetry do
  @moduledoc "Like the library, it drops an event that nothing is attached to yet."
  def attach(handler), do: :persistent_term.put(__MODULE__, handler)

  def execute(event, measurements, metadata) do
    if handler = :persistent_term.get(__MODULE__, nil) do
      handler.(event, measurements, metadata)
    end
  end
end
