//! Names that every model provider accepts.

use anyhow::ensure;

use crate::clip;

const MAX_TOOL_NAME: usize = 64;
const MAX_SERVER_NAME: usize = 32;

fn is_allowed(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '-')
}

pub(super) fn check_server_name(name: &str) -> anyhow::Result<()> {
    ensure!(
        (1..=MAX_SERVER_NAME).contains(&name.len()) && name.chars().all(is_allowed),
        "the server name {:?} must be 1 to {MAX_SERVER_NAME} ASCII letters, digits, `_` and `-`",
        clip(name, 64)
    );
    Ok(())
}

/// `SERVER__TOOL`. A name that had to be changed ends in a checksum of the original, so that it
/// does not depend on the order of the list: a permission must keep meaning the same tool.
pub(super) fn tool_name(server: &str, tool: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let plain = format!("{server}__{tool}");
    if plain.len() <= MAX_TOOL_NAME && plain.chars().all(is_allowed) && !is_taken(&plain) {
        return plain;
    }
    let allowed =
        plain.chars().map(|character| if is_allowed(character) { character } else { '_' });
    let stem: String = allowed.take(MAX_TOOL_NAME - "_0000".len()).collect();
    let mut sum =
        tool.bytes().fold(0u16, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into()));
    loop {
        let name = format!("{stem}_{sum:04x}");
        if !is_taken(&name) {
            return name;
        }
        sum = sum.wrapping_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_valid_unique_and_independent_of_order() {
        let long = "x".repeat(200);
        let longer = format!("{long}y");
        let tools = ["a_b", "a.b", "a/b", "größe", &long, &longer];
        let mut names: Vec<String> = Vec::new();
        for tool in tools {
            let name = tool_name("srv", tool, |name| names.iter().any(|taken| taken == name));
            assert!(name.len() <= 64 && name.chars().all(is_allowed), "{name}");
            assert_eq!(name, tool_name("srv", tool, |_| false));
            names.push(name);
        }
        assert_eq!(names[0], "srv__a_b");
    }

    #[test]
    fn a_taken_name_gets_a_suffix() {
        assert_eq!(tool_name("srv", "a", |name| name == "srv__a"), "srv__a_0061");
        assert_eq!(tool_name("srv", "a", |name| name != "srv__a_0062"), "srv__a_0062");
    }
}
