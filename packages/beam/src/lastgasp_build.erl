%% @private
%% @doc The build step that gets the library, for both Mix and rebar3. It never fails a build.
%%
%% The first of these wins: the package's own library, `LASTGASP_ARCHIVE', and Cargo.
-module(lastgasp_build).

-export([rebar3/1, install/2, has_warned/0]).

-type platform() :: lastgasp_library:platform().
-type source() :: {ok, Library :: binary()} | {error, unicode:chardata()}.

%% @doc The hook, which rebar3 runs in the dependency's directory.
-spec rebar3(Package :: string()) -> ok.
rebar3(Package) ->
    Built = filename:dirname(filename:dirname(filename:absname(code:which(?MODULE)))),
    Priv = filename:join(Built, "priv"),
    %% rebar3 links `priv' to the dependency's, even where that has none.
    _ = file:make_dir("priv"),
    install(filename:absname(Package), Priv).

-spec install(file:filename_all(), file:filename_all()) -> ok.
install(PackageDir, PrivDir) ->
    [Package, Priv] = [unicode:characters_to_list(Dir) || Dir <- [PackageDir, PrivDir]],
    Warning =
        try
            install(Package, Priv, lastgasp_library:platform())
        catch
            _:Reason -> io_lib:format("the library could not be installed: ~0tp", [Reason])
        end,
    warn_once(unicode:characters_to_binary(Warning), filename:join(Priv, ".warning")).

%% @doc Whether this VM's own build has said that there is no library.
-spec has_warned() -> boolean().
has_warned() ->
    persistent_term:get(?MODULE, false).

%% Returns what to warn of, if anything.
-spec install(string(), string(), {ok, platform()} | {error, string()}) -> unicode:chardata().
install(_, _, {error, Why}) ->
    ["no crash reports: ", Why];
install(Package, Priv, {ok, Platform}) ->
    Bundled = lastgasp_library:bundled(Priv, Platform),
    Installed = lastgasp_library:installed(Priv, Platform),
    case {filelib:is_regular(Bundled), filename:extension(Bundled)} of
        {true, ".so"} -> "";
        {true, _} -> put_in_place(file:read_file(Bundled), Installed);
        {false, _} -> fetch(Package, Platform, Installed, string:trim(os:getenv("LASTGASP_ARCHIVE", "")))
    end.

-spec fetch(string(), platform(), string(), Archive :: string()) -> unicode:chardata().
fetch(Package, Platform, Installed, "") ->
    %% The variable is needed only for the first build into this directory.
    Mark = Installed ++ ".from-archive",
    case filelib:is_regular(Mark) orelse lastgasp_cargo:build(Package, Platform) of
        true ->
            "";
        {ok, _} = Built ->
            put_in_place(Built, Installed);
        {error, Why} ->
            Advice =
                "Set LASTGASP_ARCHIVE to an archive of lastgasp for this machine. Then run "
                "`mix deps.compile lastgasp --force`, or delete rebar3's `_build`.",
            [["no crash reports: ", Why, "\n", Advice] || not filelib:is_regular(Installed)]
    end;
fetch(Package, Platform, Installed, Archive) ->
    case from_archive(absolute(Archive), Platform, version(Package)) of
        {ok, _} = Found ->
            Warning = put_in_place(Found, Installed),
            ok = file:write_file(Installed ++ ".from-archive", ""),
            Warning;
        {error, Why} ->
            Rest = fetch(Package, Platform, Installed, ""),
            ["LASTGASP_ARCHIVE: ", Why, [["\n", Rest] || Rest =/= ""]]
    end.

%% The path is an archive, an unpacked one, or a directory of archives.
-spec from_archive(string(), platform(), string()) -> source().
from_archive(Path, {Cpu, System} = Platform, Version) ->
    Library = lastgasp_library:file_name(Platform),
    Target = lists:concat([Cpu, "-", lists:flatten(string:replace(System, "linux", "unknown-linux"))]),
    Top = lists:concat(["lastgasp-", Version, "-", Target]),
    Inside = [filename:join(Path, Name) || Name <- [Library, Top ++ "/" ++ Library, Top ++ ".tar.gz"]],
    case [File || File <- Inside ++ [Path], filelib:is_regular(File)] of
        [File | _] ->
            case filename:basename(File) of
                Library -> described(File, file:read_file(File), file);
                _ -> unpack(File, Top ++ "/" ++ Library)
            end;
        [] ->
            case filelib:is_dir(Path) of
                true -> {error, [Path, " holds neither ", Library, " nor ", Top, ".tar.gz"]};
                false -> {error, [Path, " does not exist"]}
            end
    end.

-spec unpack(string(), string()) -> source().
unpack(Archive, Member) ->
    case erl_tar:extract(Archive, [compressed, memory, {files, [Member, "./" ++ Member]}]) of
        {ok, [{_, Library} | _]} -> {ok, Library};
        {ok, []} -> {error, [Archive, " has no ", Member, ": it is for another machine or version"]};
        Error -> described(Archive, Error, erl_tar)
    end.

-spec described(string(), {ok, binary()} | {error, term()}, module()) -> source().
described(Path, {ok, <<127, "ELF", _:36/binary, Sections:64/little, _:12/binary, Count:16/little, _/binary>> = Library}, _) when
    Sections + 64 * Count > byte_size(Library)
->
    %% Loading half a library would kill the VM.
    {error, [Path, " is cut short"]};
described(_, {ok, Library}, _) ->
    {ok, Library};
described(Path, {error, Reason}, Module) ->
    {error, [Path, ": ", Module:format_error(Reason)]}.

%% Both tools change directory, so a relative path starts from where the user ran them.
-spec absolute(string()) -> string().
absolute("~/" ++ Rest) -> filename:join(os:getenv("HOME", ""), Rest);
absolute(Path) -> filename:absname(Path, os:getenv("REBAR_ROOT_DIR", os:getenv("PWD", "."))).

-spec version(string()) -> string().
version(Package) ->
    {ok, [{application, _, Keys}]} = file:consult(filename:join(Package, "src/lastgasp.app.src")),
    proplists:get_value(vsn, Keys).

%% By a rename, so that a VM which has the old library loaded is not disturbed.
-spec put_in_place(source(), string()) -> string().
put_in_place({ok, Library} = Source, Path) ->
    case file:read_file(Path) of
        Source ->
            "";
        _ ->
            New = Path ++ "." ++ os:getpid(),
            ok = filelib:ensure_dir(Path),
            ok = file:write_file(New, Library),
            ok = file:rename(New, Path),
            ""
    end.

%% A path dependency is built at every command, so `Record' keeps the last warning.
-spec warn_once(binary(), string()) -> ok.
warn_once(<<>>, Record) ->
    _ = file:delete(Record),
    ok;
warn_once(Warning, Record) ->
    case file:read_file(Record) of
        {ok, Warning} ->
            ok;
        _ ->
            _ = filelib:ensure_dir(Record),
            _ = file:write_file(Record, Warning),
            persistent_term:put(?MODULE, binary:match(Warning, <<"no crash reports">>) =/= nomatch),
            io:format(standard_error, "lastgasp: ~ts~n", [Warning])
    end.
