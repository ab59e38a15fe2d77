//! Wires services by type: built in dependency order, released in reverse, and easy to swap.

use std::sync::{Arc, Mutex};

use scopetree::{Layer, MissingService, Scope};

#[derive(Default)]
struct Journal(Mutex<Vec<String>>);

impl Journal {
    fn write(&self, line: &str) {
        self.0.lock().unwrap().push(line.to_owned());
    }

    fn take(&self) -> String {
        std::mem::take(&mut *self.0.lock().unwrap()).join(", ")
    }
}

trait Users: Send + Sync {
    fn name(&self, id: u32) -> String;
}

struct Database;

impl Users for Database {
    fn name(&self, id: u32) -> String {
        format!("user {id}")
    }
}

struct FakeUsers;

impl Users for FakeUsers {
    fn name(&self, _id: u32) -> String {
        "test user".to_owned()
    }
}

struct Greeter(Arc<dyn Users>);

/// Notes a service's start now, and its stop when the service's own scope closes.
fn announce(scope: &Scope, journal: Arc<Journal>, name: &'static str) -> anyhow::Result<()> {
    journal.write(&format!("start {name}"));
    scope.defer(async move |_exit| {
        journal.write(&format!("stop {name}"));
        Ok(())
    })?;
    Ok(())
}

fn database() -> Layer {
    Layer::new(async |scope, services| {
        announce(&scope, services.require()?, "database")?;
        Ok(Arc::new(Database) as Arc<dyn Users>)
    })
    .needs::<Journal>()
}

fn greeter() -> Layer {
    Layer::new(async |scope, services| {
        announce(&scope, services.require()?, "greeter")?;
        Ok(Arc::new(Greeter(services.require()?)))
    })
    .needs::<Journal>()
    .needs::<dyn Users>()
}

async fn greet(layers: Layer) -> Result<String, scopetree::Cause> {
    scopetree::scoped("app", async |scope| {
        let greeter = layers.build(&scope).await?.require::<Greeter>()?;
        Ok(format!("hello, {}", greeter.0.name(7)))
    })
    .await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let journal = Arc::new(Journal::default());
    let incomplete = greeter().merge(Layer::value(journal.clone()));

    // Wiring is checked before anything starts.
    let cause = greet(incomplete.clone()).await.unwrap_err();
    println!("{}", cause.summary());
    assert!(cause.find::<MissingService>().is_some());
    assert_eq!(journal.take(), "");

    // What each layer needs decides the order, not how they were merged.
    let production = incomplete.merge(database());
    assert_eq!(greet(production.clone()).await?, "hello, user 7");
    let order = journal.take();
    println!("{order}");
    assert_eq!(order, "start database, start greeter, stop greeter, stop database");

    // A later layer replaces an earlier one of the same type, which then never starts.
    let testing = production.merge(Layer::value::<dyn Users>(Arc::new(FakeUsers)));
    assert_eq!(greet(testing).await?, "hello, test user");
    assert_eq!(journal.take(), "start greeter, stop greeter");
    Ok(())
}
