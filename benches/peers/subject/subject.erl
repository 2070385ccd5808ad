%% Loads the NIF that SUBJECT_NIF names. Figures are printed as a name and a number on a line.
-module(subject).
-export([die/0, live/0, start/0, install/0, nothing/0, snapshot/0, crash/0]).

-define(CALLS, 2000000).
%% Long enough for a handler's periodic work to have run.
-define(SETTLED_MS, 2500).

-spec die() -> no_return().
die() ->
    ok = load(),
    ?MODULE:install(),
    ?MODULE:crash().

-spec live() -> no_return().
live() ->
    dirty(),
    timer:sleep(50),
    Before = dirty(),
    ok = load(),
    ?MODULE:install(),
    timer:sleep(?SETTLED_MS),
    Grown = dirty() - Before,
    {Microseconds, ok} = timer:tc(fun() -> call(?CALLS) end),
    finish([{dirty, Grown}, {call, Microseconds * 1000 / ?CALLS}, {pause, pause()}]).

-spec start() -> no_return().
start() ->
    timer:sleep(50),
    ok = load(),
    finish([{init, ?MODULE:install()}]).

-spec finish([{atom(), number()}]) -> no_return().
finish(Figures) ->
    [io:format("~s ~w~n", [Name, Value]) || {Name, Value} <- Figures],
    halt().

-spec load() -> ok | {error, term()}.
load() -> erlang:load_nif(os:getenv("SUBJECT_NIF"), 0).

%% Private dirty memory, in KiB.
-spec dirty() -> integer().
dirty() ->
    {ok, Text} = file:read_file("/proc/self/smaps_rollup"),
    [_, Rest] = binary:split(Text, <<"\nPrivate_Dirty:">>),
    [Size | _] = binary:split(Rest, <<" ">>, [global, trim_all]),
    binary_to_integer(Size).

-spec call(non_neg_integer()) -> ok.
call(0) -> ok;
call(Left) ->
    ?MODULE:nothing(),
    call(Left - 1).

%% The most milliseconds for which this process does not run while another takes a snapshot.
-spec pause() -> float().
pause() ->
    Start = erlang:monotonic_time(microsecond),
    spawn_monitor(fun ?MODULE:snapshot/0),
    longest_gap(Start, 0) / 1000.

-spec longest_gap(integer(), integer()) -> integer().
longest_gap(Last, Longest) ->
    Now = erlang:monotonic_time(microsecond),
    receive
        {'DOWN', _, process, _, Reason} ->
            normal = Reason,
            max(Longest, erlang:monotonic_time(microsecond) - Last)
    after 0 -> longest_gap(Now, max(Longest, Now - Last))
    end.

-spec install() -> float().
install() -> erlang:nif_error(not_loaded).

-spec nothing() -> {}.
nothing() -> erlang:nif_error(not_loaded).

-spec snapshot() -> {}.
snapshot() -> erlang:nif_error(not_loaded).

-spec crash() -> no_return().
crash() -> erlang:nif_error(not_loaded).
