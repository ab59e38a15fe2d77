//! Ordering a layer's recipes before anything is started.

use std::collections::HashMap;

use super::{Layer, Recipe};
use crate::services::Key;
use crate::{MissingService, Services};

/// Services that need each other, so that none of them can be built first.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("services depend on each other in a cycle: {}", .types.join(" -> "))]
pub struct DependencyCycle {
    types: Vec<&'static str>,
}

impl DependencyCycle {
    /// The names of the types, each needing the next. The last is the first again.
    pub fn type_names(&self) -> &[&'static str] {
        &self.types
    }
}

pub(super) struct Step {
    pub(super) recipe: Recipe,
    /// The earlier steps whose services this one is given.
    pub(super) inputs: Vec<usize>,
    /// The length of its longest chain of inputs.
    pub(super) depth: usize,
}

pub(super) struct Plan {
    pub(super) steps: Vec<Step>,
    /// The steps whose services are in the result.
    pub(super) outputs: Vec<usize>,
}

pub(super) fn plan(layer: &Layer, base: &Services) -> anyhow::Result<Plan> {
    let mut planner = Planner { base, steps: Vec::new(), placed: HashMap::new(), path: Vec::new() };
    let mut outputs = Vec::new();
    for recipe in &layer.recipes {
        outputs.extend(planner.place(recipe, &[layer])?);
    }
    Ok(Plan { steps: planner.steps, outputs })
}

struct Planner<'a> {
    base: &'a Services,
    steps: Vec<Step>,
    placed: HashMap<u64, usize>,
    /// The recipes being placed, each needed by the one before.
    path: Vec<&'a Recipe>,
}

impl<'a> Planner<'a> {
    /// Gives the recipe's step, or `None` if the base has its service already.
    ///
    /// `visible` holds the layers in which its needs are looked up, innermost last.
    fn place(
        &mut self,
        recipe: &'a Recipe,
        visible: &[&'a Layer],
    ) -> anyhow::Result<Option<usize>> {
        if self.base.lookup(recipe.provides).is_some_and(|had| had.built_by == Some(recipe.id)) {
            return Ok(None);
        }
        if let Some(&step) = self.placed.get(&recipe.id) {
            return Ok(Some(step));
        }
        if let Some(start) = self.path.iter().position(|open| open.id == recipe.id) {
            let cycle = self.path[start..].iter().chain([&recipe]);
            return Err(DependencyCycle { types: cycle.map(|r| r.provides.name).collect() }.into());
        }
        self.path.push(recipe);
        let visible = [visible, &[&recipe.private]].concat();
        let private = recipe.private.recipes.iter().map(|provider| provider.provides);
        let mut inputs = Vec::new();
        for need in private.chain(recipe.needs.iter().copied()) {
            inputs.extend(self.satisfy(recipe, need, &visible)?);
        }
        self.path.pop();
        let depth = inputs.iter().map(|&input| self.steps[input].depth + 1).max().unwrap_or(0);
        self.placed.insert(recipe.id, self.steps.len());
        self.steps.push(Step { recipe: recipe.clone(), inputs, depth });
        Ok(Some(self.steps.len() - 1))
    }

    fn satisfy(
        &mut self,
        user: &Recipe,
        need: Key,
        visible: &[&'a Layer],
    ) -> anyhow::Result<Option<usize>> {
        let is_in_base = self.base.lookup(need).is_some();
        // A service that needs its own type wraps the one in the base, if there is one.
        let provides =
            |other: &&Recipe| other.provides.id == need.id && !(other.id == user.id && is_in_base);
        for (level, layer) in visible.iter().enumerate().rev() {
            if let Some(provider) = layer.recipes.iter().rfind(provides) {
                return self.place(provider, &visible[..=level]);
            }
        }
        if is_in_base {
            return Ok(None);
        }
        Err(MissingService { service: need.name, needed_by: Some(user.provides.name) }.into())
    }
}
