//! `--schema`.

use std::path::Path;

use scopetree_host::AnswerFormat;
use serde_json::Value;

use crate::exit::Failure;
use crate::text::one_line;
use crate::toml_file;

/// How many of an answer's faults the model is told at once.
const FAULTS_TOLD: usize = 8;

pub(super) async fn read(path: &Path) -> Result<AnswerFormat, Failure> {
    let refuse =
        |why: String| Failure::usage(format!("{}: {}", path.display(), one_line(&why, 400)));
    let schema: Value = serde_json::from_str(&toml_file::read(path).await?)
        .map_err(|error| refuse(format!("it is not JSON: {error}")))?;
    let validator = jsonschema::validator_for(&schema)
        .map_err(|error| refuse(format!("it is not a usable JSON Schema: {}", describe(&error))))?;
    Ok(AnswerFormat::new(schema, move |answer| {
        let faults = validator.iter_errors(answer).take(FAULTS_TOLD);
        let faults: Vec<_> = faults.map(|fault| one_line(&describe(&fault), 400)).collect();
        if faults.is_empty() { Ok(()) } else { Err(faults.join("; ")) }
    }))
}

fn describe(error: &jsonschema::ValidationError<'_>) -> String {
    match error.instance_path().as_str() {
        "" => error.to_string(),
        path => format!("at {path}, {error}"),
    }
}
