%% @private
%% @doc Tells the log and `telemetry' of reports that earlier runs left.
%%
%% They are logged at once, since a node in a crash loop may not live much longer. But the project's
%% own application starts after this one, and that is where it adds its error tracker's handler. So
%% each new handler gets them too, and once it has started the events are emitted.
-module(lastgasp_news).

-export([tell/1, start_link/2]).

-define(POLL_MS, 10).
%% With no application starting for this many polls, those that are still loaded may never start.
-define(QUIET_POLLS, 25).
-define(MOST_POLLS, 6000).

%% @doc Returns the child that does what must wait, if anything must.
-spec tell([lastgasp:report()]) -> [supervisor:child_spec()].
tell([]) ->
    [];
tell(Reports) ->
    Told = logger:get_handler_ids(),
    log(Reports, #{}),
    case is_awaited() of
        true ->
            [#{id => ?MODULE, start => {?MODULE, start_link, [Reports, Told]}, restart => temporary}];
        false ->
            emit(Reports),
            []
    end.

-spec start_link([lastgasp:report()], [atom()]) -> {ok, pid()}.
start_link(Reports, Told) ->
    {ok,
        proc_lib:spawn_link(fun() ->
            wait(Reports, Told, ?MOST_POLLS, ?QUIET_POLLS),
            emit(Reports)
        end)}.

%% A handler is told as soon as it is seen, since the start that added it may crash again.
-spec wait([lastgasp:report()], [atom()], non_neg_integer(), non_neg_integer()) -> ok.
wait(_, _, Left, Quiet) when Left =:= 0; Quiet =:= 0 ->
    ok;
wait(Reports, Told, Left, Quiet) ->
    timer:sleep(?POLL_MS),
    State = {is_awaited(), proplists:get_value(starting, application:info())},
    Handlers = logger:get_handler_ids(),
    Handlers -- Told =:= [] orelse log_to_others(Reports, Told),
    case State of
        {false, _} -> ok;
        {true, []} -> wait(Reports, Handlers, Left - 1, Quiet - 1);
        {true, _} -> wait(Reports, Handlers, Left - 1, ?QUIET_POLLS)
    end.

%% Whether an application that depends on this one has yet to start.
-spec is_awaited() -> boolean().
is_awaited() ->
    Waiting = application:loaded_applications() -- application:which_applications(infinity),
    Needs = [Names || {App, _, _} <- Waiting, {ok, Names} <- [application:get_key(App, applications)]],
    lists:member(lastgasp, lists:append(Needs)).

-spec log_to_others([lastgasp:report()], [atom()]) -> ok.
log_to_others(Reports, Told) ->
    Filter = fun
        (#{meta := #{lastgasp_repeat := true}}, _) -> stop;
        (_, _) -> ignore
    end,
    _ = [logger:add_handler_filter(Id, ?MODULE, {Filter, []}) || Id <- Told],
    log(Reports, #{lastgasp_repeat => true}),
    lists:foreach(fun(Id) -> logger:remove_handler_filter(Id, ?MODULE) end, Told).

-spec log([lastgasp:report()], logger:metadata()) -> ok.
log(Reports, Metadata) ->
    lists:foreach(
        fun(#{head := Head, path := Path, signature := Signature} = Report) ->
            {Level, Title} = title(Report),
            Text = io_lib:format("lastgasp: ~ts~n~ts~nReport: ~ts", [Title, Head, Path]),
            Facts = #{lastgasp_report => Path, lastgasp_signature => Signature},
            logger:log(Level, unicode:characters_to_binary(Text), maps:merge(Metadata, Facts))
        end,
        Reports
    ),
    %% The reports are marked as seen, so the lines must be out before the next crash.
    call_if_present('Elixir.Logger', flush, []),
    Writers = [Id || #{id := Id, module := logger_std_h} <- logger:get_handler_config()],
    lists:foreach(fun(Id) -> call_if_present(logger_std_h, filesync, [Id]) end, Writers).

-spec title(lastgasp:report()) -> {logger:level(), io_lib:chars()}.
title(#{crash_loop := Crashes}) when is_integer(Crashes) ->
    {error, io_lib:format("crash loop: ~b crashes in the last 15 minutes. The latest:", [Crashes])};
title(#{crashed := true, kind := <<"memory_pressure">>}) ->
    {error, "an earlier run was most likely killed for lack of memory."};
title(#{crashed := true}) ->
    {error, "an earlier run crashed."};
title(#{kind := <<"memory_pressure">>}) ->
    {warning, "an earlier run came near its memory limit."};
title(#{kind := <<"hang">>}) ->
    {warning, "a hang was reported."};
title(#{}) ->
    {notice, "a snapshot was taken."}.

-spec emit([lastgasp:report()]) -> ok.
emit(Reports) ->
    Event = [lastgasp, report],
    lists:foreach(fun(R) -> call_if_present(telemetry, execute, [Event, #{count => 1}, R]) end, Reports).

%% The module may be absent, or its application not running.
-spec call_if_present(module(), atom(), list()) -> ok.
call_if_present(Module, Function, Arguments) ->
    try apply(Module, Function, Arguments) of
        _ -> ok
    catch
        _:_ -> ok
    end.
