%% @private
%% @doc Builds the library from the repository that the package is in.
-module(lastgasp_cargo).

-export([build/2]).

-type failure() :: {error, unicode:chardata()}.

-spec build(string(), lastgasp_library:platform()) -> {ok, binary()} | failure().
build(Package, Platform) ->
    Repository = filename:join(Package, "../.."),
    try
        os:find_executable("cargo") =/= false orelse
            throw("the package has no library for this machine, and Cargo is not on PATH"),
        filelib:is_regular(filename:join(Repository, "plugin/include/lastgasp.h")) orelse
            throw("the package has no library for this machine, and is not in lastgasp's repository"),
        Target = filename:absname(os:getenv("CARGO_TARGET_DIR", "target"), Repository),
        Library = filename:join([Target, "release", lastgasp_library:file_name(Platform)]),
        filelib:is_regular(Library) orelse io:format("Building lastgasp's library with Cargo~n"),
        Build = ["build", "--quiet", "--release", "--locked", "-p", "lastgasp-plugin"],
        run(Repository, "cargo", Build ++ ["--target-dir", Target | options(Platform)]),
        {ok, _} = file:read_file(without_debug_info(Library, Platform))
    catch
        throw:Why -> {error, Why}
    end.

%% With musl, Rust makes no shared library unless it is told to link the C library dynamically.
-spec options(lastgasp_library:platform()) -> [string()].
options({_, "linux-musl"}) -> ["--config", "build.rustflags=['-Ctarget-feature=-crt-static']"];
options(_) -> [].

%% It is most of the file on Linux, and would go into every release.
-spec without_debug_info(string(), lastgasp_library:platform()) -> string().
without_debug_info(Library, {_, "apple-darwin"}) ->
    Library;
without_debug_info(Library, _) ->
    Stripped = Library ++ ".stripped",
    try run(filename:dirname(Library), "strip", ["-S", "-o", Stripped, Library]) of
        ok -> Stripped
    catch
        throw:_ -> Library
    end.

-spec run(string(), string(), [string()]) -> ok.
run(Dir, Program, Arguments) ->
    Path = os:find_executable(Program),
    Path =/= false orelse throw([Program, " is not on PATH"]),
    Options = [{cd, Dir}, {args, Arguments}, exit_status, stderr_to_stdout, binary, in],
    case output(open_port({spawn_executable, Path}, Options), <<>>) of
        {0, _} -> ok;
        {_, Output} -> throw(io_lib:format("~ts failed:~n~ts", [Program, Output]))
    end.

-spec output(port(), binary()) -> {integer(), binary()}.
output(Port, SoFar) ->
    receive
        {Port, {data, More}} -> output(Port, <<SoFar/binary, More/binary>>);
        {Port, {exit_status, Status}} -> {Status, SoFar}
    end.
