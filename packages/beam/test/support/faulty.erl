-module(faulty).
-export([crash/0, store/1]).

crash() ->
    ok = erlang:load_nif(os:getenv("FAULTY_LIBRARY"), 0),
    {stored, ?MODULE:store(1)}.

store(_) -> erlang:nif_error(not_loaded).
