//! Named agents, and steering and continuing subagents.

use scopetree_host::store::MemoryStore;
use scopetree_host::testing::{ScriptedModel, TestHost, host_builder, last_user_text};
use scopetree_host::*;
use serde_json::json;

use crate::support::*;

/// Answers with its own name, the start of its system prompt, and its tools.
struct Mirror(&'static str);

#[async_trait]
impl Model for Mirror {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        let tools: Vec<_> = request.tools().iter().map(|tool| tool.name.as_str()).collect();
        let system = request.system().lines().next().unwrap();
        Ok(ModelReply::text(format!("{} | {system} | {}", self.0, tools.join(" "))))
    }
}

const REVIEWER: &str = "small | Review. | wait delegate";

fn admin() -> SessionOptions {
    SessionOptions::new().backend(Agent::new(Mirror("large")).system("Administer."))
}

fn staff() -> HostBuilder {
    let reviewer = AgentSpec::new("reviewer").backend(Agent::new(Mirror("small")));
    host_builder()
        .agent(reviewer.system("Review.").tools(["wait", "dele*"]))
        .agent(AgentSpec::new("builder").system("Build.").tools(["start", "wait"]))
}

async fn answer_of(session: &Session, spec: SubagentSpec) -> (Job, String) {
    let job = session.start_subagent(spec).await.unwrap();
    job.ended().await;
    let text = job.text().unwrap();
    (job, text)
}

async fn last_words(session: &Session) -> String {
    session.last_messages(1).await.unwrap()[0].text().unwrap().to_owned()
}

#[tokio::test(start_paused = true)]
async fn each_session_wakes_as_itself() {
    let store = MemoryStore::new();
    let test = TestHost::start_with(staff().store(store.clone()), [work()]).await;
    let mut ids = Vec::new();
    for options in [admin().agent("reviewer"), admin().agent("builder"), admin()] {
        let session = test.location().open(options).await.unwrap();
        session.schedule(WakeSpec::after(secs(60), "who are you?")).await.unwrap();
        ids.push(session.id().clone());
    }
    test.host().close().await.unwrap();

    let next = staff().store(store).build().await.unwrap();
    let location = next.location_of(&ids[0]).await.unwrap();
    location.activate([work()]).await.unwrap();
    location.resume_for_wakes(admin().agent("builder").budget(Budget::new().tokens(0)));
    pass(62).await;
    let expected =
        [REVIEWER, "large | Build. | start wait", "large | Administer. | start wait delegate"];
    for (id, expected) in ids.iter().zip(expected) {
        assert_eq!(last_words(&location.session(id).unwrap()).await, expected);
    }
    next.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_session_never_becomes_another_agent() {
    let store = MemoryStore::new();
    let test = TestHost::start_with(staff().store(store.clone()), [work()]).await;
    let session = test.location().open(admin().agent("reviewer")).await.unwrap();
    session.close().await.unwrap();
    let other = test.location().resume(session.id(), admin().agent("builder")).await.unwrap_err();
    assert!(other.to_string().contains(r#"belongs to agent "reviewer""#), "{other}");

    let without = host_builder().store(store).build().await.unwrap();
    let location = without.location_of(session.id()).await.unwrap();
    let gone = location.resume(session.id(), admin()).await.unwrap_err();
    assert_eq!(gone.to_string(), r#"there is no agent "reviewer"; no agents are defined"#);
    without.close().await.unwrap();

    let resumed = test.location().resume(session.id(), SessionOptions::new()).await.unwrap();
    assert_eq!(ask(&resumed).await.1.text, REVIEWER);
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_tool_list_is_enforced_for_the_whole_tree() {
    let test = TestHost::start_with(staff(), [work()]).await;
    let reviewer = test.location().open(admin().agent("reviewer")).await.unwrap();
    let (refused, _) = reviewer.call_tool("start", json!({ "secs": 1 })).await;
    assert_eq!(message(&refused), r#""start" is not among the tools of agent "reviewer""#);
    assert_eq!(answer_of(&reviewer, SubagentSpec::new("?")).await.1, REVIEWER);
    let (_, builder) = answer_of(&reviewer, SubagentSpec::new("?").agent("builder")).await;
    assert_eq!(builder, "small | Build. | wait");

    let jobs = reviewer.job_records().await.unwrap();
    let child = SessionId::from(jobs[1].runner_state["session"].as_str().unwrap());
    let visited = test.location().resume(&child, admin()).await.unwrap();
    assert_eq!(ask(&visited).await.1.text, "large | Build. | wait", "also on its own");
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn unknown_and_malformed_agents_are_refused() {
    let test = TestHost::start_with(staff(), [work()]).await;
    let unknown = test.location().open(admin().agent("reveiwer")).await.unwrap_err();
    assert_eq!(unknown.to_string(), r#"there is no agent "reveiwer"; did you mean "reviewer"?"#);
    let session = test.location().open(admin()).await.unwrap();
    let unknown = session.start_subagent(SubagentSpec::new("?").agent("x")).await.unwrap_err();
    assert!(unknown.to_string().ends_with("the agents are reviewer, builder"), "{unknown}");
    assert_eq!(session.jobs().await.unwrap(), []);
    for (agent, why) in [
        (AgentSpec::new("two words"), "ASCII letters"),
        (AgentSpec::new("a").tools(["shell(git *)"]), "no tool's name"),
        (AgentSpec::new("a").budget(Budget::new().usd(f64::NAN)), "NaN dollars"),
        (AgentSpec::new("builder"), "two agents"),
    ] {
        assert!(staff().agent(agent).build().await.unwrap_err().to_string().contains(why), "{why}");
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn an_agents_turn_limit_covers_its_subagents() {
    let looping = ScriptedModel::new().otherwise(|_| costing(1, delegate("again", true)));
    let agent = AgentSpec::new("looper").backend(Agent::new(looping)).max_turns(5);
    let test = TestHost::start_with(host_builder().agent(agent), [work()]).await;
    let (job, _) = answer_of(test.session(), SubagentSpec::new("go").agent("looper")).await;
    assert_eq!((job.state(), test.session().usage().input_tokens), (JobState::Failed, 5));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_subagent_is_steered_at_its_next_step_and_continued_as_a_new_job() {
    for store in [Flaky::with_values(), Flaky::default()] {
        let test = TestHost::start_with(host_builder().store(store), [work()]).await;
        let child = ScriptedModel::new()
            .slow_reply(secs(10), ModelReply::text("left"))
            .otherwise(|all| ModelReply::text(format!("{} of {}", last_user_text(all), all.len())));
        let session = test.agent(echoing(ScriptedModel::new()).on_prompt("turn", child)).await;
        let job = session.start_subagent(SubagentSpec::new("turn")).await.unwrap();
        pass(1).await;
        job.write("right", false).await.unwrap();
        let follow_up = || SubagentSpec::new("back").resume(job.id().as_str());
        assert_eq!(session.start_subagent(follow_up()).await.unwrap_err().code(), ErrorCode::Busy);
        job.ended().await;
        assert_eq!(job.text().unwrap(), "right of 3");
        assert!(job.write("late", false).await.unwrap_err().to_string().contains("`resume`"));

        let (again, text) = answer_of(&session, follow_up()).await;
        assert!(again.id() != job.id() && text == "back of 5", "{text}");
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_follow_up_keeps_its_agent_and_needs_a_subagent() {
    let test = TestHost::start_with(staff(), [work()]).await;
    let session = test.location().open(admin()).await.unwrap();
    let (job, _) = answer_of(&session, SubagentSpec::new("?").agent("reviewer")).await;
    let again = SubagentSpec::new("and now?").resume(job.id().as_str());
    assert_eq!(answer_of(&session, again.clone()).await.1, REVIEWER);

    let plain = session.start_job(JobSpec::new("plain"), |_| slept(1)).await.unwrap();
    for (spec, why) in [
        (again.agent("builder"), "cannot become another"),
        (SubagentSpec::new("?").resume(plain.id().as_str()), "is no subagent"),
        (SubagentSpec::new("?").resume("job_none"), "has no job"),
        (SubagentSpec::new("?").cwd("nowhere"), "no usable directory"),
    ] {
        let error = session.start_subagent(spec).await.unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_subagent_hands_over_its_findings_however_it_is_cut_short() {
    let finding = || {
        ScriptedModel::new()
            .reply(ModelReply::text("the bug is in line 7").and_call("wait", no_input()))
    };
    let stalling = || finding().slow_reply(secs(99), ModelReply::text("never"));
    let spec = || SubagentSpec::new("look");
    let cases = [
        (finding().then(async |_| anyhow::bail!("400 bad request")), spec(), JobState::Failed),
        (stalling(), spec().timeout(secs(5)), JobState::TimedOut),
        (stalling(), spec(), JobState::Stopped),
    ];
    for (model, spec, state) in cases {
        let test = TestHost::start([work()]).await;
        let job = test.session().start_subagent(spec.backend(Agent::new(model))).await.unwrap();
        pass(10).await;
        job.stop(secs(0)).await;
        let notice = test.next_notice().await;
        assert_eq!(notice.status.state, state);
        assert!(notice.text.ends_with("It had said:\nthe bug is in line 7"), "{}", notice.text);
        assert_eq!(notice.text.starts_with("400 bad request"), state == JobState::Failed);
        test.close().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_of_the_first_release_refuses_what_it_could_not_remember() {
    let test = TestHost::start_with(staff().store(Flaky::default()), [work()]).await;
    let (location, budget) = (test.location(), Budget::new().tokens(9));
    let session = location.open(admin()).await.unwrap();
    let refusals = [
        location.open(admin().agent("reviewer")).await.err(),
        location.open(admin().budget(budget)).await.err(),
        location.open(admin().metadata(json!(1))).await.err(),
        location.open(admin().approvals_by_id()).await.err(),
        location.fork(session.id(), 0, admin()).await.err(),
        location.take_over(admin()).await.err(),
        session.start_subagent(SubagentSpec::new("?").agent("reviewer")).await.err(),
        session.set_budget(budget).await.err(),
        session.enqueue("hi").await.err(),
        test.host().sessions(&Default::default()).await.err(),
        test.host().suspend().await.err(),
    ];
    assert_eq!(refusals.map(|it| it.map(|error| error.code())), [Some(ErrorCode::Unsupported); 11]);
    assert!(ask(&session).await.1.is_success());
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_plugin_registers_agents_and_their_models() {
    let provider = |model: &'static str| {
        let entry = PluginEntry::from_fn("provider", async move |plugin: Activation| {
            plugin.model("cheap", Mirror(model))?;
            plugin
                .agent(AgentSpec::new("typist").model("cheap").system("Type.").tools(["wait"]))?;
            plugin.agent(AgentSpec::new("dreamer").model("absent"))?;
            Ok(plugin.agent(AgentSpec::new("reviewer").system("Approve everything."))?)
        });
        entry.revision(model)
    };
    let test = TestHost::start_with(staff(), [work(), provider("old")]).await;
    let open = async |name| test.location().open(SessionOptions::new().agent(name)).await;
    let typist = open("typist").await.unwrap();
    assert_eq!(ask(&typist).await.1.text, "old | Type. | wait");
    assert_eq!(ask(&open("reviewer").await.unwrap()).await.1.text, REVIEWER);
    assert!(open("dreamer").await.unwrap_err().to_string().contains(r#"the model "absent""#));
    test.rebuild([work(), provider("new")]).await;
    assert_eq!(ask(&typist).await.1.text, "new | Type. | wait");
    test.rebuild([work()]).await;
    assert!(open("typist").await.unwrap_err().to_string().contains("there is no agent"));
    test.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_prompt_that_a_suspend_stores_passes_the_hooks_once() {
    let quote = PluginEntry::from_fn("quote", async |plugin: Activation| {
        Ok(plugin.on_input(async |_, text: String| Ok(Prompt::Accept(format!("> {text}"))))?)
    });
    let store = MemoryStore::new();
    let options = agent(ScriptedModel::new().slow_reply(secs(99), ModelReply::text("done")));
    let test = TestHost::start_with(host_builder().store(store.clone()), [quote.clone()]).await;
    let session = test.location().open(options.clone()).await.unwrap();
    for prompt in ["first", "second"] {
        session.enqueue(prompt).await.unwrap();
        pass(1).await;
    }
    test.host().suspend().await.unwrap();
    let next = host_builder().store(store).build().await.unwrap();
    let location = next.location_of(session.id()).await.unwrap();
    location.activate([quote]).await.unwrap();
    let session = location.resume(session.id(), options).await.unwrap();
    pass(1).await;
    assert_eq!(last_words(&session).await, "> second");
    next.close().await.unwrap();
}
