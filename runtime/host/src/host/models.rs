//! The models that plugins register. This is above `plugin/`, which cannot name a [`Model`].

use std::sync::Arc;

use async_trait::async_trait;

use crate::agent::{Agent, Model, ModelReply, ModelRequest};
use crate::base::{Error, nearest, shorten};
use crate::location::Location;
use crate::plugin::{Activation, Demand, ListedModel, ROUNDS, Registry};

impl Activation {
    /// Offers a model by name, for an agent or a [`ModelCall`](crate::ModelCall) to choose.
    ///
    /// A later plugin's model of the same name takes precedence. If a rebuild's deadline cuts off a
    /// call, it is retried on whichever model then has the name.
    pub fn model(&self, name: impl Into<String>, model: impl Model) -> Result<(), Error> {
        let (name, model) = (name.into(), Arc::new(model) as Arc<dyn Model>);
        let backend = Arc::new(Agent::new(ByName::of(&name, &*model)));
        self.register_model(name, Arc::new(model), backend)
    }
}

impl Location {
    /// The model that a plugin has registered under `name`. The handle outlasts rebuilds.
    pub async fn model(&self, name: &str) -> Result<Arc<dyn Model>, Error> {
        let plugins = self.gate().look(|plugins| demand(plugins, name)).await;
        Ok(Arc::new(ByName::of(name, &*find(&plugins, name)?.1)))
    }
}

/// Holds nothing of the plugin's, and finds its model anew for each call.
struct ByName {
    name: String,
    qualified_name: String,
    context_size: Option<u64>,
    reads_images: bool,
    lacks_price: bool,
}

impl ByName {
    fn of(name: &str, model: &dyn Model) -> Self {
        Self {
            name: name.to_owned(),
            qualified_name: model.qualified_name().unwrap_or(name).to_owned(),
            context_size: model.context_size(),
            reads_images: model.reads_images(),
            lacks_price: model.lacks_price(),
        }
    }
}

#[async_trait]
impl Model for ByName {
    async fn respond(&self, request: &ModelRequest<'_>) -> anyhow::Result<ModelReply> {
        let cut_off = format!("a rebuild cut off the call of model {:?}", self.name);
        for attempt in 0..ROUNDS {
            if attempt > 0 {
                request.report_retry(&cut_off).await;
            }
            let gate = request.session().location().gate();
            let lease = gate.enter(None, |plugins| demand(plugins, &self.name)).await;
            let (listed, model) = find(lease.registry(), &self.name)?;
            if let Some(reply) = lease.run(&listed.code.owner, model.respond(request)).await {
                return reply;
            }
        }
        anyhow::bail!(cut_off)
    }

    fn qualified_name(&self) -> Option<&str> {
        Some(&self.qualified_name)
    }

    fn context_size(&self) -> Option<u64> {
        self.context_size
    }

    fn reads_images(&self) -> bool {
        self.reads_images
    }

    fn lacks_price(&self) -> bool {
        self.lacks_price
    }
}

fn demand(plugins: &Registry, name: &str) -> Demand {
    let owner = plugins.model(name).map(|model| &model.code.owner);
    Demand::default().uses(owner).awaits_all_if(owner.is_none())
}

fn find<'a>(plugins: &'a Registry, name: &str) -> Result<(&'a ListedModel, Arc<dyn Model>), Error> {
    let found = plugins.model(name).and_then(|listed| {
        Some((listed, listed.code.get()?.downcast_ref::<Arc<dyn Model>>()?.clone()))
    });
    found.ok_or_else(|| {
        let near = nearest(name, plugins.models.iter().map(|model| model.name.as_str()));
        let hint = near.map(|near| format!("; did you mean {near:?}?")).unwrap_or_default();
        Error::invalid(format!("no plugin has a model named {:?}{hint}", shorten(name, 64)))
    })
}
