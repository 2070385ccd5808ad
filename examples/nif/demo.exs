# A GenServer that calls the example NIF, as an application would.
#
#     elixir -pa DIRECTORY_OF_CRASHY_BEAM demo.exs null_write dirty_cpu

defmodule MyApp.Index do
  @moduledoc false
  use GenServer

  @impl true
  def init(merged), do: {:ok, merged}

  @impl true
  def handle_call({:merge, way, place}, _from, merged) do
    {:reply, merge(way, place), merged + 1}
  end

  @spec merge(:crashy.way(), :crashy.place()) :: :merged
  def merge(way, place) do
    :ok = :crashy.die(way, place)
    :merged
  end
end

way = System.argv() |> Enum.at(0, "null_write") |> String.to_atom()
place = System.argv() |> Enum.at(1, "normal") |> String.to_atom()
{:ok, _} = GenServer.start_link(MyApp.Index, 0, name: MyApp.Index)
GenServer.call(MyApp.Index, {:merge, way, place}, :infinity)
