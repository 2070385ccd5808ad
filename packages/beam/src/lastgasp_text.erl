%% @private
%% @doc Terms as the text that the library takes.
-module(lastgasp_text).

-export([of_term/1, of_setting/1]).

%% @doc Never fails, since a note is not worth the caller's life.
-spec of_term(term()) -> binary().
of_term(Binary) when is_binary(Binary) ->
    Binary;
of_term(Atom) when is_atom(Atom) ->
    atom_to_binary(Atom);
of_term(Term) ->
    try unicode:characters_to_binary(Term) of
        Text when is_binary(Text) -> Text;
        _ -> printed(Term)
    catch
        error:badarg -> printed(Term)
    end.

%% @doc As the setting's environment variable would have it.
-spec of_setting(term()) -> binary().
of_setting(Unset) when Unset =:= nil; Unset =:= undefined ->
    <<>>;
of_setting([First | _] = Names) when not is_integer(First), length(Names) > 0 ->
    iolist_to_binary(lists:join(",", [of_term(Name) || Name <- Names]));
of_setting(Value) ->
    of_term(Value).

-spec printed(term()) -> binary().
printed(Term) ->
    unicode:characters_to_binary(io_lib:format("~0tp", [Term], [{chars_limit, 256}])).
