//! Carrying out a plan.
//!
//! The services lie side by side in one parallel scope. Each starts once its inputs are there, and
//! closes once its users have.

use std::panic::Location;

use tokio::sync::SetOnce;

use super::Layer;
use super::plan::{Plan, plan};
use crate::services::Service;
use crate::tree::{Finalizer, Kind, Origin, role};
use crate::{Cause, Scope, Services};

pub(super) async fn run(
    layer: Layer,
    scope: Scope,
    base: Services,
    location: &'static Location<'static>,
) -> Result<Services, Cause> {
    let plan = plan(&layer, &base).map_err(|error| scope.node.failure(error, location))?;
    let origin = Origin::at("layers", Kind::Plain, location).with_role(role::PARALLEL);
    let built = scope.build_child(origin, |home, builder| start_all(&plan, &base, home, builder));
    Ok(built.await?.1)
}

async fn start_all(
    plan: &Plan,
    base: &Services,
    home: Scope,
    builder: Scope,
) -> anyhow::Result<Services> {
    let built: &Vec<SetOnce<Service>> = &plan.steps.iter().map(|_| SetOnce::new()).collect();
    let with = async |steps: &[usize]| {
        let mut services = Vec::new();
        for &step in steps {
            services.push(built[step].wait().await.clone());
        }
        base.extended(services)
    };
    let mut starts = Vec::new();
    for (index, own) in open_scopes(plan, &home)? {
        let (step, with) = (&plan.steps[index], &with);
        starts.push(move |_| async move {
            let recipe = &step.recipe;
            let service = (recipe.construct)(own.clone(), with(&step.inputs).await).await;
            let mut service = service.map_err(|error| own.node.failure(error, recipe.location))?;
            service.built_by = Some(recipe.id);
            built[index].set(service).ok();
            Ok(())
        });
    }
    builder.all_at(home.node.location, starts).await?;
    Ok(with(&plan.outputs).await)
}

/// Gives each step a scope that closes only after those of its users. Inputs come before users.
fn open_scopes(plan: &Plan, home: &Scope) -> Result<Vec<(usize, Scope)>, Cause> {
    let mut order: Vec<_> = (0..plan.steps.len()).collect();
    order.sort_by_key(|&index| plan.steps[index].depth);
    let mut places: Vec<Option<Scope>> = vec![None; order.len()];
    let mut scopes = Vec::new();
    for index in order {
        let (step, location) = (&plan.steps[index], plan.steps[index].recipe.location);
        let place = home.child_from(Origin::at("service", Kind::Plain, location));
        let own = place.child_from(Origin::at(step.recipe.provides.name, Kind::Plain, location));
        for input in step.inputs.iter().filter_map(|&input| places[input].as_ref()) {
            let released = place.closed();
            input.node.defer(Finalizer::new(location, async |_| {
                released.await;
                Ok(())
            }))?;
        }
        places[index] = Some(place);
        scopes.push((index, own));
    }
    Ok(scopes)
}
