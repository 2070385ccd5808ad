%% @doc Crash reports for the VM and every NIF in it.
%%
%% Starting the application is enough. The functions here add to reports and list them. Where
%% lastgasp is disabled or has no library, they do nothing.
-module(lastgasp).

-export([annotate/2, breadcrumb/1, snapshot/1, reports/0]).
-export_type([report/0]).

-type report() :: #{
    path := binary(),
    kind := binary(),
    message := binary(),
    signature := binary(),
    time := binary(),
    head := binary(),
    crashed := boolean(),
    crash_loop := pos_integer() | false
}.
%% A report on disk. `path' is its directory, and `head' the first paragraph of its summary.
%% `crashed' is false for a snapshot or a hang, and while the process still runs. On the newest of
%% three or more crashes in the last 15 minutes, `crash_loop' is their number.

%% @doc Sets a value for reports to show. It belongs to the whole VM, and the last of each key stays.
%% The first 64 keys are kept. A key is cut at 64 bytes and a value at 256. A term that is not text
%% is printed.
-spec annotate(Key :: term(), Value :: term()) -> ok.
annotate(Key, Value) ->
    lastgasp_nif:annotate(lastgasp_text:of_term(Key), lastgasp_text:of_term(Value)).

%% @doc Adds a line, with the time, to the trail that reports show. The last 64 are kept, each cut
%% at 256 bytes.
-spec breadcrumb(Message :: term()) -> ok.
breadcrumb(Message) ->
    lastgasp_nif:breadcrumb(lastgasp_text:of_term(Message)).

%% @doc Writes a full report of the running VM, and returns its directory. The VM pauses while its
%% stacks are read, and the caller waits for the whole report.
-spec snapshot(Reason :: term()) -> {ok, Dir :: binary()} | {error, Why :: binary()}.
snapshot(Reason) ->
    lastgasp_nif:snapshot(lastgasp_text:of_term(Reason)).

%% @doc The reports in this VM's directory, newest first.
-spec reports() -> [report()].
reports() ->
    lastgasp_nif:as_maps(lastgasp_nif:reports()).
