%% @private
%% @doc Where the library for this machine is, in the application's `priv'.
-module(lastgasp_library).

-export([find/0, platform/0, platform/1, bundled/2, installed/2, file_name/1]).
-export_type([platform/0]).

-type platform() :: {Cpu :: string(), System :: string()}.

-spec find() -> {ok, file:filename()} | {error, string()}.
find() ->
    case {platform(), code:priv_dir(lastgasp)} of
        {{ok, Platform}, Priv} when is_list(Priv) ->
            Paths = [bundled(Priv, Platform), installed(Priv, Platform)],
            case [P || P <- Paths, filename:extension(P) =:= ".so", filelib:is_regular(P)] of
                [Path | _] -> {ok, Path};
                [] -> {error, "the package was built without a library for " ++ name(Platform)}
            end;
        {{ok, _}, _} ->
            {error, "the application has no priv directory"};
        {Error, _} ->
            Error
    end.

-spec platform() -> {ok, platform()} | {error, string()}.
platform() ->
    platform(erlang:system_info(system_architecture)).

%% @doc From a triple such as `x86_64-pc-linux-gnu' or `aarch64-apple-darwin23.1.0'.
-spec platform(string()) -> {ok, platform()} | {error, string()}.
platform(Triple) ->
    Known = [
        {"^x86_64-.*linux-musl", {"x86_64", "linux-musl"}},
        {"^aarch64-.*linux-musl", {"aarch64", "linux-musl"}},
        {"^x86_64-.*linux(-gnu)?$", {"x86_64", "linux-gnu"}},
        {"^aarch64-.*linux(-gnu)?$", {"aarch64", "linux-gnu"}},
        {"^x86_64-apple-darwin", {"x86_64", "apple-darwin"}},
        {"^(aarch64|arm|arm64)-apple-darwin", {"aarch64", "apple-darwin"}}
    ],
    case [Platform || {Pattern, Platform} <- Known, re:run(Triple, Pattern) =/= nomatch] of
        [Platform | _] -> {ok, Platform};
        [] -> {error, "there is no back end for " ++ Triple}
    end.

%% @doc The library that came with the package.
-spec bundled(file:filename(), platform()) -> file:filename().
bundled(Priv, Platform) ->
    filename:join([Priv, "native", name(Platform), file_name(Platform)]).

%% @doc The one that the build put there. The VM loads only a `.so', even on a Mac.
-spec installed(file:filename(), platform()) -> file:filename().
installed(Priv, Platform) ->
    filename:join([Priv, "installed", name(Platform), "liblastgasp_plugin.so"]).

-spec file_name(platform()) -> string().
file_name({_, "apple-darwin"}) -> "liblastgasp_plugin.dylib";
file_name(_) -> "liblastgasp_plugin.so".

-spec name(platform()) -> string().
name({Cpu, System}) -> Cpu ++ "-" ++ System.
