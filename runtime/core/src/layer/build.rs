//! Carrying out a plan.
//!
//! Each wave of independent services is one parallel scope, so the ordinary close of the tree
//! releases a wave together, and the waves in reverse.

use std::panic::Location;

use super::Layer;
use super::plan::{Plan, plan};
use crate::services::Service;
use crate::tree::{Kind, Origin};
use crate::{Cause, Scope, ScopeOptions, Services};

/// Closes the scope of a build that is dropped halfway.
struct Rollback(Option<Scope>);

impl Drop for Rollback {
    fn drop(&mut self) {
        if let Some(Scope { node }) = &self.0 {
            node.request_close(Some(&node.interruption()));
        }
    }
}

pub(super) async fn run(
    layer: Layer,
    scope: Scope,
    base: Services,
    location: &'static Location<'static>,
) -> Result<Services, Cause> {
    let plan = plan(&layer, &base).map_err(|error| scope.node.failure(error, location))?;
    let home = scope.child_from(Origin::at("layers", Kind::Plain, location));
    let mut rollback = Rollback(Some(home.clone()));
    let result = start_waves(&plan, &home, &base).await;
    rollback.0 = None;
    let cause = match result {
        Ok(services) if !home.is_closing() => return Ok(services),
        Ok(_) => scope.node.refusal(location),
        Err(cause) => cause,
    };
    // Left with the scope during the rollback, in case this future is dropped meanwhile.
    if !home.is_closing() {
        home.node.record(&cause);
    }
    match home.close_with(cause.clone()).await {
        Ok(()) => Err(cause),
        Err(cleanup) => Err(cause.and(&cleanup)),
    }
}

async fn start_waves(plan: &Plan, home: &Scope, base: &Services) -> Result<Services, Cause> {
    let location = home.node.location;
    let mut built: Vec<Option<Service>> = vec![None; plan.steps.len()];
    let with = |built: &[Option<Service>], steps: &[usize]| {
        base.extended(steps.iter().filter_map(|&step| built[step].clone()))
    };
    let waves = plan.steps.iter().map(|step| step.wave + 1).max().unwrap_or(0);
    for wave in 0..waves {
        let origin = Origin::at(format!("wave {wave}"), Kind::Plain, location);
        let wave_scope = home.child_from(origin.with(ScopeOptions::new().parallel()));
        let mut starts = Vec::new();
        for (index, step) in plan.steps.iter().enumerate().filter(|(_, step)| step.wave == wave) {
            let recipe = step.recipe.clone();
            let origin = Origin::at(recipe.provides.name, Kind::Plain, recipe.location);
            let (own, inputs) = (wave_scope.child_from(origin), with(&built, &step.inputs));
            starts.push(move |_| async move {
                match (recipe.construct)(own.clone(), inputs).await {
                    Ok(mut service) => {
                        service.built_by = Some(recipe.id);
                        Ok((index, service))
                    }
                    Err(error) => Err(own.node.failure(error, recipe.location).into()),
                }
            });
        }
        for (index, service) in home.all_at(location, starts).await? {
            built[index] = Some(service);
        }
    }
    Ok(with(&built, &plan.outputs))
}
