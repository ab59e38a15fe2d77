//! Rules for single commands, such as `shell(git status*)`.

use super::script::{Clarity, Script, Word};

/// Commands that run the command in their arguments.
const WRAPPERS: &str = "builtin command coproc doas env exec find ionice nice nohup setsid stdbuf \
    sudo time timeout watch xargs";
/// Commands that run a script, or change what a later name means.
const INTERPRETERS: &str = ". alias bash dash enable eval hash ksh sh source trap zsh";
/// For "always": commands whose arguments make little difference to the risk.
const UTILITIES: &str = "cat cd cut df diff du echo file grep head jq ls mkdir ps pwd pytest sleep \
    stat tail touch tr wc which";
/// For "always": commands whose first argument says what they do.
const WITH_SUBCOMMANDS: &str = "bun cargo git go gradle just make mvn npm pip pnpm yarn";
/// Stands for a space inside a word, since spaces separate words. No understood script has one.
const INNER_SPACE: &str = "\0";

fn is_among(names: &str, word: &Word) -> bool {
    names.split(' ').any(|name| name == file_name(&word.known))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The words up to the first expansion, each whole one followed by a space, and whether that is all.
fn known_text(words: &[Word]) -> (String, bool) {
    let mut text = String::new();
    for word in words {
        text += &word.known.replace(' ', INNER_SPACE);
        if !word.is_complete {
            return (text, false);
        }
        text.push(' ');
    }
    (text, true)
}

/// What is between the parentheses of a rule.
#[derive(Debug)]
pub(super) struct Pattern {
    start: String,
    /// Whether anything may follow.
    is_open: bool,
}

impl Pattern {
    /// `None` unless `rule` is `shell(…)` around one plain command, and perhaps a final `*`.
    pub(super) fn of_rule(rule: &str) -> Option<Self> {
        let inside = rule.trim().strip_prefix("shell(")?.strip_suffix(')')?.trim();
        let (source, is_open) = inside.strip_suffix('*').map_or((inside, false), |s| (s, true));
        if source.is_empty() {
            return is_open.then_some(Self { start: String::new(), is_open });
        }
        let script = Script::parse(source);
        let ([words], Clarity::Plain) = (&script.commands[..], script.clarity) else { return None };
        let (mut start, is_complete) = known_text(words);
        if is_open && !source.ends_with(' ') {
            start.pop();
        }
        is_complete.then_some(Self { start, is_open })
    }

    /// Whether the command matches, whatever its expansions give.
    pub(super) fn covers(&self, command: &[Word]) -> bool {
        let (text, is_complete) = known_text(command);
        if self.is_open { text.starts_with(&self.start) } else { is_complete && text == self.start }
    }

    /// Like [`covers`](Self::covers), but also under another path, or behind a wrapper like `sudo`.
    pub(super) fn catches(&self, command: &[Word]) -> bool {
        variants(command).any(|variant| self.covers(&variant))
    }

    /// Whether the command could turn out to match once its words are expanded.
    pub(super) fn might_catch(&self, command: &[Word]) -> bool {
        variants(command).any(|variant| {
            let (text, is_complete) = known_text(&variant);
            !variant[0].is_complete || (!is_complete && self.start.starts_with(&text))
        })
    }
}

/// Whether the command runs shell code that is not in the script, as `eval` and `bash -c` do.
pub(super) fn hides_commands(command: &[Word]) -> bool {
    variants(command).any(|variant| is_among(INTERPRETERS, &variant[0]))
}

/// The command, those that it may run as a wrapper, and each of them without its directory.
fn variants(command: &[Word]) -> impl Iterator<Item = Vec<Word>> {
    /// More than any rule is likely to name. It keeps the cost linear.
    const COMPARED_WORDS: usize = 64;
    let is_wrapper = command.first().is_some_and(|name| is_among(WRAPPERS, name));
    // To `find`, a dot is the directory.
    let starts = (0..command.len())
        .filter(move |start| *start == 0 || (is_wrapper && command[*start].known != "."));
    starts.flat_map(|start| {
        let words: Vec<_> = command[start..].iter().take(COMPARED_WORDS).cloned().collect();
        let mut bare = words.clone();
        bare[0].known = file_name(&words[0].known).to_owned();
        [words, bare]
    })
}

/// The rule that an answer of "always" to this command stands for, if one can express it.
pub(super) fn rule_for(command: &[Word]) -> Option<String> {
    let is_simple = |text: &str| {
        let is_safe = |c: char| c.is_alphanumeric() || "_-./:,+@%=".contains(c);
        !text.is_empty() && text.chars().all(is_safe)
    };
    let (named, end) = match command {
        [name, ..] if is_among(UTILITIES, name) => (&command[..1], " *"),
        [name, action, ..]
            if is_among(WITH_SUBCOMMANDS, name) && !action.known.starts_with('-') =>
        {
            // `npm run` says nothing yet.
            let length = if matches!(&*action.known, "run" | "exec" | "x") { 3 } else { 2 };
            command.get(..length).map_or((command, ""), |named| (named, " *"))
        }
        _ => (command, ""),
    };
    let quoted = named.iter().map(|Word { known, .. }| match is_simple(known) {
        true => known.clone(),
        false => format!("'{}'", known.replace('\'', r"'\''")),
    });
    let rule = format!("shell({}{end})", quoted.collect::<Vec<_>>().join(" "));
    Pattern::of_rule(&rule).is_some_and(|pattern| pattern.covers(command)).then_some(rule)
}
