//! Finds the commands in a bash script.
//!
//! The grammar misses some commands that bash runs. So only listed constructs count as understood,
//! and only where every character outside them is white space.

use tree_sitter::{Node, Parser};

/// A longer script is not understood. The parser's time can grow faster than its input.
const LONGEST_SCRIPT: usize = 16 << 10;

/// Syntax that only joins commands and words.
const PLAIN: &str = "command command_name comment concatenation do_group elif_clause else_clause \
    file_descriptor if_statement list negated_command number pipeline program raw_string \
    redirected_statement string string_content subshell while_statement word";
/// Syntax whose commands can be found, but which does more than run them.
const READABLE: &str = "binary_expression brace_expression command_substitution for_statement \
    herestring_redirect process_substitution simple_expansion special_variable_name test_operator \
    unary_expression variable_name";

/// How much of a script's effect its commands show.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Clarity {
    /// It runs its commands, and does nothing else.
    Plain,
    /// It runs no other command, but has a substitution or a redirection to a file.
    Readable,
    /// It may run anything.
    Unclear,
}

#[derive(Debug)]
pub(super) struct Script {
    /// Those that were found. An unclear script may have more.
    pub(super) commands: Vec<Vec<Word>>,
    pub(super) clarity: Clarity,
}

/// A word without its quotes.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Word {
    /// The word up to its first expansion, such as `$HOME` or `*`.
    pub(super) known: String,
    /// Whether it has no expansion.
    pub(super) is_complete: bool,
}

impl Script {
    pub(super) fn parse(source: &str) -> Self {
        let mut parser = Parser::new();
        let ready = parser.set_language(&tree_sitter_bash::LANGUAGE.into()).is_ok();
        let tree = (ready && source.len() <= LONGEST_SCRIPT).then(|| parser.parse(source, None));
        let mut script = Self { commands: Vec::new(), clarity: Clarity::Unclear };
        let Some(Some(tree)) = tree else { return script };
        let misread = |c: char| c == '`' || (c.is_control() && !matches!(c, '\n' | '\t'));
        if !(tree.root_node().has_error() || source.contains(misread) || source.contains("\\\n")) {
            script.clarity = Clarity::Plain;
        }
        let (mut nodes, mut covered) = (vec![tree.root_node()], 0);
        while let Some(node) = nodes.pop() {
            script.require(clarity_of(node, source));
            if node.kind() == "command" {
                script.add_command(node, source);
            }
            if node.child_count() == 0 {
                script.require_blank(source.get(covered..node.start_byte()));
                covered = node.end_byte();
            }
            nodes.extend(children(node).into_iter().rev());
        }
        script.require_blank(source.get(covered..));
        script
    }

    fn require(&mut self, clarity: Clarity) {
        self.clarity = self.clarity.max(clarity);
    }

    fn require_blank(&mut self, gap: Option<&str>) {
        if !gap.is_some_and(|gap| gap.trim_ascii().is_empty()) {
            self.require(Clarity::Unclear);
        }
    }

    fn add_command(&mut self, command: Node<'_>, source: &str) {
        let (mut words, mut previous_end) = (Vec::new(), None);
        for part in children(command) {
            let gap = previous_end.and_then(|end| source.get(end..part.start_byte()));
            previous_end = Some(part.end_byte());
            if part.kind().ends_with("_redirect") || part.kind() == "variable_assignment" {
                continue;
            }
            let word = Word::unquote(text_of(part, source));
            let is_apart = gap.is_none_or(|gap| !gap.is_empty() && !gap.contains('\n'));
            if word.is_none() || !is_apart || part.kind() == "subshell" {
                self.require(Clarity::Unclear);
            }
            words.extend(word);
        }
        // `printf -v PATH` assigns, and `test -v 'a[$(x)]'` substitutes.
        let names_a_variable = matches!(&words[..], [name, rest @ ..]
            if ["printf", "test", "["].contains(&&*name.known)
                && rest.iter().any(|word| word.known.starts_with("-v")));
        if names_a_variable || words.first().is_none_or(|name| name.known.contains('=')) {
            self.require(Clarity::Unclear);
        }
        self.commands.push(words);
    }
}

fn children(node: Node<'_>) -> Vec<Node<'_>> {
    node.children(&mut node.walk()).collect()
}

fn text_of<'a>(node: Node<'_>, source: &'a str) -> &'a str {
    source.get(node.byte_range()).unwrap_or_default()
}

fn clarity_of(node: Node<'_>, source: &str) -> Clarity {
    let (kind, text) = (node.kind(), text_of(node, source));
    let listed = |kinds: &str| kinds.split(' ').any(|listed| listed == kind);
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let starts_a_word = || {
        let before = source.get(..node.start_byte()).unwrap_or_default();
        let rest = before.strip_suffix([' ', '\t', '\n']);
        before.is_empty() || rest.is_some_and(|rest| !rest.ends_with('\\'))
    };
    match kind {
        "$" => Clarity::Readable,
        "comment" if !starts_a_word() => Clarity::Unclear,
        "word" if text.contains("$(") || text.contains('\n') => Clarity::Unclear,
        "file_redirect" => redirection(node, source),
        "compound_statement" if text.starts_with("{ ") || text.starts_with("{\n") => Clarity::Plain,
        "expansion" if is_name(text.trim_start_matches("${").trim_end_matches('}')) => {
            Clarity::Readable
        }
        "test_command" if !text.contains([';', '|', '&', '\n', '<', '>', '(']) => Clarity::Readable,
        _ if !node.is_named() || listed(PLAIN) => Clarity::Plain,
        _ if listed(READABLE) => Clarity::Readable,
        _ => Clarity::Unclear,
    }
}

fn redirection(node: Node<'_>, source: &str) -> Clarity {
    // The grammar takes the command's later arguments for further targets.
    let targets: Vec<_> = node.children_by_field_name("destination", &mut node.walk()).collect();
    let [target] = targets[..] else { return Clarity::Unclear };
    let operator = source.get(node.start_byte()..target.start_byte()).unwrap_or_default();
    let descriptor = operator.split(['<', '>', '&']).next().unwrap_or_default();
    let target = text_of(target, source);
    if operator.contains('\n') || !descriptor.chars().all(|c| c.is_ascii_digit()) {
        Clarity::Unclear
    } else if target == "/dev/null" || (operator.ends_with(">&") && matches!(target, "1" | "2")) {
        Clarity::Plain
    } else {
        Clarity::Readable
    }
}

impl Word {
    /// `None` if bash would not read `source` as one word.
    fn unquote(source: &str) -> Option<Self> {
        let (mut known, mut quote) = (String::new(), None);
        let mut characters = source.chars().peekable();
        while let Some(character) = characters.next() {
            match (quote, character) {
                (Some(open), _) if open == character => quote = None,
                (Some('\''), _) => known.push(character),
                (Some(_), '\\') => {
                    known.push(characters.next_if(|next| "$\"\\".contains(*next)).unwrap_or('\\'));
                }
                (None, '\\') => known.push(characters.next()?),
                (None, '\'' | '"') => quote = Some(character),
                (None, '~') if !known.is_empty() && !known.ends_with(['=', ':']) => known.push('~'),
                (_, '$') | (None, '*' | '?' | '[' | '{' | '~' | '<' | '>') => {
                    return Some(Self { known, is_complete: false });
                }
                (None, ' ' | '\t' | '\n' | ';' | '&' | '|' | '(' | ')') => return None,
                _ => known.push(character),
            }
        }
        quote.is_none().then_some(Self { known, is_complete: true })
    }
}
