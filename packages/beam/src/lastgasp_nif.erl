%% @private
%% @doc The library, which is liblastgasp_plugin.so. Without it the functions here do nothing.
-module(lastgasp_nif).

-export([start/1, annotate/2, breadcrumb/1, snapshot/1, reports/0, unseen_reports/0, as_maps/1]).
-export([start/2]).
-nifs([start/2, annotate/2, breadcrumb/1, snapshot/1, reports/0, unseen_reports/0]).
-on_load(load/0).

-type failure() :: {error, Why :: binary()}.
-type problem() :: {Variable :: binary(), Why :: binary()} | (Warning :: binary()).
-type started() :: {ok, {WasRunning :: boolean(), [problem()]}} | failure().
-type listing() :: {ok, [tuple()]} | failure().

-define(SETTINGS, {?MODULE, settings}).
-define(FAILURE, {?MODULE, failure}).

%% It succeeds in any case: a release does not boot if one of its modules fails to load.
-spec load() -> ok.
load() ->
    case load_from(lastgasp_library:find()) of
        ok ->
            %% After a hot upgrade this is a new copy of the library, which must join the first.
            Settings = persistent_term:get(?SETTINGS, no),
            _ = Settings =:= no orelse start(Settings),
            ok;
        {error, Why} ->
            persistent_term:put(?FAILURE, {error, unicode:characters_to_binary(Why)})
    end.

-spec load_from({ok, file:filename()} | {error, string()}) -> ok | {error, string()}.
load_from({ok, Path}) ->
    case erlang:load_nif(filename:rootname(Path), 0) of
        ok -> ok;
        {error, {_, Why}} -> {error, Why}
    end;
load_from(Error) ->
    Error.

%% @doc Installs the reporter. `WasRunning' says that something other than this module had.
-spec start([{Variable :: binary(), Value :: binary()}]) -> started().
start(Settings) ->
    IsRestart = persistent_term:get(?SETTINGS, no) =/= no,
    {Variables, Values} = lists:unzip(Settings),
    case start(Variables, Values) of
        {ok, {WasRunning, Problems}} ->
            IsRestart orelse persistent_term:put(?SETTINGS, Settings),
            {ok, {WasRunning andalso not IsRestart, Problems}};
        Failure ->
            Failure
    end.

-spec start([binary()], [binary()]) -> started().
start(_Variables, _Values) -> failure().

-spec annotate(binary(), binary()) -> ok.
annotate(_Key, _Value) -> ok.

-spec breadcrumb(binary()) -> ok.
breadcrumb(_Message) -> ok.

-spec snapshot(binary()) -> {ok, binary()} | failure().
snapshot(_Reason) -> failure().

-spec reports() -> listing().
reports() -> failure().

%% @doc Marks them as seen, for every process that uses the directory.
-spec unseen_reports() -> listing().
unseen_reports() -> failure().

-spec as_maps(listing()) -> [lastgasp:report()].
as_maps({ok, Reports}) ->
    Keys = [path, kind, message, signature, time, head, crashed, crash_loop],
    [maps:from_list(lists:zip(Keys, tuple_to_list(Report))) || Report <- Reports];
as_maps({error, _}) ->
    [].

%% Its type is hidden from Dialyzer, since the NIFs that replace its callers can succeed.
-spec failure() -> term().
failure() ->
    persistent_term:get(?FAILURE).
