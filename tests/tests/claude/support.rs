use scopetree_claude::ClaudeCode;
use scopetree_host::testing::TestHost;
use scopetree_host::{Event, Host, Outcome, PluginEntry, Query, Session, SessionOptions};
use scopetree_tests::{PATIENCE, Sandbox};

/// What a stand-in's script can say. `hear WORD` reads the input up to a line with that word.
const VOCABULARY: &str = r#"
say() { printf '%s\n' "$1"; }
hear() { while read -r line; do case $line in *"$1"*) return ;; esac; done; exit 0; }
init() { say '{"type":"system","subtype":"init","session_id":"c1"}'; }
state() { say '{"type":"system","subtype":"session_state_changed","state":"'"$1"'"}'; }
tasks() { say '{"type":"system","subtype":"background_tasks_changed","tasks":'"$1"'}'; }
result() { say '{"type":"result","subtype":"success","is_error":false,"result":"'"$1"'"}'; }
ask() { say '{"type":"control_request","request_id":"'"$1"'","request":'"$2"'}'; }
hook() { ask hook '{"subtype":"hook_callback","input":{"hook_event_name":'"$1"'}}'; hear hook; }
begin() { hear '"role":"user"'; state running; init; }
finish() { result "$1"; state idle; }
stay() { cat >/dev/null; }
"#;

/// Saves a shell script that stands in for the CLI, and returns the arguments that `sh` needs.
pub(crate) fn stand_in_args(sandbox: &Sandbox, script: &str) -> [String; 1] {
    [sandbox.write("cli.sh", format!("{VOCABULARY}{script}")).display().to_string()]
}

pub(crate) fn stand_in(sandbox: &Sandbox, script: &str) -> ClaudeCode {
    confined(sandbox, ClaudeCode::new("sh").args(stand_in_args(sandbox, script)))
}

/// Gives the program the sandbox's environment, and no other.
pub(crate) fn confined(sandbox: &Sandbox, claude: ClaudeCode) -> ClaudeCode {
    let command = sandbox.program("sh");
    let vars = command.as_std().get_envs();
    vars.fold(claude.env_clear(), |claude, (name, value)| claude.env(name, value.unwrap()))
}

pub(crate) async fn open(sandbox: &Sandbox, claude: ClaudeCode) -> (TestHost, Session) {
    open_with(sandbox, SessionOptions::new().backend(claude), Vec::new()).await
}

pub(crate) async fn open_with(
    sandbox: &Sandbox,
    options: SessionOptions,
    plugins: Vec<PluginEntry>,
) -> (TestHost, Session) {
    let host = TestHost::start_in(sandbox.cwd(), Host::builder(), plugins).await;
    let session = host.location().open(options).await.unwrap();
    (host, session)
}

pub(crate) async fn close(sandbox: &Sandbox, host: TestHost) {
    host.close().await;
    sandbox.assert_nothing_left();
}

pub(crate) async fn patiently<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("gave up waiting")
}

pub(crate) async fn until(query: &mut Query, wanted: impl Fn(&Event) -> bool) -> Event {
    loop {
        match patiently(query.next()).await.unwrap() {
            event if wanted(&event) => return event,
            Event::Result(outcome) => panic!("the query ended early: {outcome:?}"),
            _ => {}
        }
    }
}

pub(crate) fn is_held(event: &Event) -> bool {
    matches!(event, Event::Held { .. })
}

/// The rest of a query. Panics unless its one terminal is last.
pub(crate) async fn drain(query: Query) -> (Vec<Event>, Outcome) {
    let mut events: Vec<_> = patiently(futures::StreamExt::collect(query)).await;
    let Some(Event::Result(outcome)) = events.pop() else { panic!("no terminal: {events:?}") };
    assert!(!events.iter().any(|event| matches!(event, Event::Result(_))));
    (events, *outcome)
}

pub(crate) async fn ask(session: &Session, prompt: &str) -> Outcome {
    drain(session.query(prompt).await.unwrap()).await.1
}

/// One whole query of a session of its own.
pub(crate) async fn run_once(sandbox: &Sandbox, claude: ClaudeCode) -> (Vec<Event>, Outcome) {
    let (host, session) = open(sandbox, claude).await;
    let all = drain(session.query("play:main").await.unwrap()).await;
    close(sandbox, host).await;
    all
}
