%% @private
%% @doc Installs the reporter. Nothing that goes wrong here keeps the node from starting.
-module(lastgasp_app).
-behaviour(application).
-behaviour(supervisor).

-export([start/2, stop/1, init/1]).

-spec start(application:start_type(), []) -> {ok, pid()}.
start(_Type, []) ->
    Environment = application:get_all_env(lastgasp),
    Settings = [{variable(Key), lastgasp_text:of_setting(Value)} || {Key, Value} <- Environment],
    Children =
        case is_disabled(Settings) orelse install(lists:keydelete(variable(disable), 1, Settings)) of
            ok -> lastgasp_news:tell(lastgasp_nif:as_maps(lastgasp_nif:unseen_reports()));
            _ -> []
        end,
    {ok, _} = supervisor:start_link(?MODULE, Children).

%% @doc The reporter stays, since a crash during shutdown is a crash too.
-spec stop(term()) -> ok.
stop(_State) ->
    ok.

-spec init([supervisor:child_spec()]) -> {ok, {supervisor:sup_flags(), [supervisor:child_spec()]}}.
init(Children) ->
    {ok, {#{}, Children}}.

-spec install([{binary(), binary()}]) -> ok | error.
install(Settings) ->
    case lastgasp_nif:start(Settings) of
        {ok, {WasRunning, Problems}} ->
            lastgasp:annotate(otp_project, project()),
            lists:foreach(fun warn_of/1, Problems),
            WasRunning andalso warn_of_unused(Settings),
            ok;
        {error, Why} ->
            lastgasp_build:has_warned() orelse warn_of(<<"no crash reports: ", Why/binary>>),
            error
    end.

%% Every node's program is `beam.smp', so this keeps projects that share a directory apart.
-spec project() -> unicode:chardata().
project() ->
    case {init:script_id(), file:get_cwd()} of
        {{"Erlang/OTP", _}, {ok, Dir}} -> filename:basename(Dir);
        {{Release, _}, _} -> Release;
        _ -> "unknown"
    end.

-spec warn_of({binary(), binary()} | binary()) -> ok.
warn_of({<<"LASTGASP_", Name/binary>>, Why}) ->
    logger:warning("lastgasp: the setting ~ts is ignored: ~ts", [string:lowercase(Name), Why]);
warn_of(Warning) ->
    logger:warning("lastgasp: ~ts", [Warning]).

%% The first copy of lastgasp to start keeps its settings, and takes only the metadata's keys from ours.
-spec warn_of_unused([{binary(), binary()}]) -> ok.
warn_of_unused(Settings) ->
    Given = [Variable || {Variable, Value} <- Settings, Value =/= <<>>, os_value(Variable) =:= <<>>],
    case lists:delete(variable(logger_metadata), Given) of
        [] ->
            ok;
        Unused ->
            logger:warning(
                "lastgasp: a NIF or the preloaded plugin started lastgasp first, so the application's "
                "settings are not used. Set ~ts in the VM's environment instead.",
                [lists:join(", ", Unused)]
            )
    end.

-spec is_disabled([{binary(), binary()}]) -> boolean().
is_disabled(Settings) ->
    Variable = variable(disable),
    Value =
        case os_value(Variable) of
            <<>> -> proplists:get_value(Variable, Settings, <<>>);
            Set -> Set
        end,
    re:run(Value, "^\\s*(1|true|yes|on)\\s*$", [caseless]) =/= nomatch.

-spec variable(term()) -> binary().
variable(Key) ->
    <<"LASTGASP_", (string:uppercase(lastgasp_text:of_term(Key)))/binary>>.

-spec os_value(binary()) -> binary().
os_value(Variable) ->
    lastgasp_text:of_term(string:trim(os:getenv(binary_to_list(Variable), ""))).
