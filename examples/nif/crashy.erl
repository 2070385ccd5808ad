%% The Erlang side of the example NIF. CRASHY_LIBRARY is the library's path, without ".so".
%%
%%     erl -noshell -eval 'crashy:die(null_write, dirty_cpu)'
-module(crashy).
-export([die/2, ping/0, on_normal/1, on_dirty_cpu/1, on_dirty_io/1, on_own_thread/1]).
-export_type([way/0, place/0]).
-on_load(load/0).

-type way() ::
    null_write | null_call | overflow | past_end_of_file | illegal_instruction | breakpoint
    | division_by_zero | forbidden_call | failed_assert | double_free | abort | fatal_panic
    | huge_allocation | leak | caught_panic | snapshot.
-type place() :: normal | dirty_cpu | dirty_io | own_thread | destructor.

-spec die(way(), place()) -> ok.
die(Way, normal) -> ok = on_normal(Way);
die(Way, dirty_cpu) -> ok = on_dirty_cpu(Way);
die(Way, dirty_io) -> ok = on_dirty_io(Way);
die(Way, own_thread) -> ok = on_own_thread(Way);
die(Way, destructor) ->
    spawn(fun() -> doomed_resource(Way) end),
    timer:sleep(infinity).

%% CRASHY_IN_LOAD names a way to die while the library loads.
-spec load() -> ok | {error, term()}.
load() ->
    Library = os:getenv("CRASHY_LIBRARY", "target/release/libcrashy"),
    erlang:load_nif(Library, list_to_atom(os:getenv("CRASHY_IN_LOAD", "no"))).

-spec ping() -> ok.
ping() -> erlang:nif_error(not_loaded).

-spec on_normal(way()) -> ok.
on_normal(_Way) -> erlang:nif_error(not_loaded).

-spec on_dirty_cpu(way()) -> ok.
on_dirty_cpu(_Way) -> erlang:nif_error(not_loaded).

-spec on_dirty_io(way()) -> ok.
on_dirty_io(_Way) -> erlang:nif_error(not_loaded).

-spec on_own_thread(way()) -> ok.
on_own_thread(_Way) -> erlang:nif_error(not_loaded).

-spec doomed_resource(way()) -> reference().
doomed_resource(_Way) -> erlang:nif_error(not_loaded).
