defmodule Mix.Tasks.Compile.Lastgasp do
  @moduledoc false
  use Mix.Task.Compiler

  @impl true
  def run(_arguments) do
    Code.prepend_path(Mix.Project.compile_path())
    # The module is compiled by the step before this one.
    apply(:lastgasp_build, :install, [File.cwd!(), Path.join(Mix.Project.app_path(), "priv")])
    {:noop, []}
  end
end

defmodule Lastgasp.MixProject do
  use Mix.Project

  {:ok, [{:application, :lastgasp, app}]} = :file.consult("#{__DIR__}/src/lastgasp.app.src")
  @app app

  def project do
    [
      app: :lastgasp,
      version: to_string(@app[:vsn]),
      description: to_string(@app[:description]),
      elixir: "~> 1.14",
      compilers: [:erlang, :lastgasp, :elixir, :app],
      erlc_options: [:debug_info, :warn_missing_spec],
      test_ignore_filters: [~r/support/]
    ]
  end

  # Logger starts first, so that an earlier crash is logged the way that the project has set up.
  def application, do: [mod: @app[:mod], extra_applications: [:logger]]
end
