use std::fmt::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::Scope;

/// Deeper levels are printed with their depth as a number, so that output stays linear.
const MAX_INDENT: usize = 32;

/// What a node of a [`Snapshot`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum NodeKind {
    /// A root, a child scope, or the scope around an inline body.
    Scope,
    /// A forked body.
    Fiber,
    /// An acquisition or an uninterruptible region.
    Uninterruptible,
    /// A finalizer that is running. Those that wait for their turn are not shown.
    Finalizer,
}

/// How far along a node of a [`Snapshot`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum NodeState {
    /// It takes new work, and its body, if any, is running.
    Open,
    /// It has started closing.
    Closing,
    /// It has ended. Only the top of a snapshot can be closed, as finished children leave the tree.
    Closed,
}

impl fmt::Display for NodeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Scope => "scope",
            Self::Fiber => "fiber",
            Self::Uninterruptible => "uninterruptible",
            Self::Finalizer => "finalizer",
        })
    }
}

impl fmt::Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Open => "open",
            Self::Closing => "closing",
            Self::Closed => "closed",
        })
    }
}

/// A copy of a scope and everything under it, from [`Scope::snapshot`]. `Display` draws the tree.
///
/// It keeps nothing in the tree alive, and is cheap to clone. Nothing about it is recursive, so any
/// depth is safe. With the `serde` feature it is stored as `{"version": 1, "nodes": [...]}`: a flat
/// list, parents first, of `depth`, `name`, `kind`, `state`, `age_ms` and `location`.
#[derive(Clone)]
pub struct Snapshot {
    rows: Arc<[Row]>,
    index: usize,
}

#[cfg_attr(feature = "serde", derive(Clone, serde::Serialize, serde::Deserialize))]
struct Row {
    depth: usize,
    name: String,
    kind: NodeKind,
    state: NodeState,
    age_ms: u64,
    location: String,
    /// The index just past this row's last descendant.
    #[cfg_attr(feature = "serde", serde(skip))]
    end: usize,
}

impl Scope {
    /// Copies the live tree under this scope.
    ///
    /// Nodes are read one at a time while the tree runs on, so it is not one instant's picture.
    ///
    /// ```
    /// let app = scopetree::Scope::root("app");
    /// app.child("server").child("connection");
    /// let snapshot = app.snapshot();
    /// let names: Vec<_> = snapshot.iter().map(|node| node.name().to_owned()).collect();
    /// assert_eq!(names, ["app", "server", "connection"]);
    /// println!("{snapshot}");
    /// ```
    pub fn snapshot(&self) -> Snapshot {
        let now = Instant::now();
        let mut rows = Vec::new();
        self.node.walk(|seen| {
            let name = if seen.is_inline_finalizer { "finalizer" } else { seen.node.name.as_str() };
            rows.push(Row {
                depth: seen.depth,
                name: name.to_owned(),
                kind: seen.kind,
                state: seen.state,
                age_ms: now.duration_since(seen.since).as_millis().try_into().unwrap_or(u64::MAX),
                location: format!("{}:{}", seen.location.file(), seen.location.line()),
                end: 0,
            });
        });
        Snapshot::from_rows(rows)
    }
}

impl Snapshot {
    fn from_rows(mut rows: Vec<Row>) -> Self {
        for index in (0..rows.len()).rev() {
            let mut end = index + 1;
            while rows.get(end).is_some_and(|next| next.depth > rows[index].depth) {
                end = rows[end].end;
            }
            rows[index].end = end;
        }
        Self { rows: rows.into(), index: 0 }
    }

    fn row(&self) -> &Row {
        &self.rows[self.index]
    }

    fn at(&self, index: usize) -> Self {
        Self { rows: self.rows.clone(), index }
    }

    /// The node's name.
    pub fn name(&self) -> &str {
        &self.row().name
    }

    /// What the node is.
    pub fn kind(&self) -> NodeKind {
        self.row().kind
    }

    /// How far along the node was.
    pub fn state(&self) -> NodeState {
        self.row().state
    }

    /// How long the node had existed, in whole milliseconds of tokio's clock. Nodes that one poll
    /// of a task has made are as old as the first of them.
    pub fn age(&self) -> Duration {
        Duration::from_millis(self.row().age_ms)
    }

    /// Where the node was created, as `file:line`.
    pub fn location(&self) -> &str {
        &self.row().location
    }

    /// How many levels the node is below the scope of which the snapshot was taken.
    pub fn depth(&self) -> usize {
        self.row().depth
    }

    /// The node's children, oldest first.
    pub fn children(&self) -> impl Iterator<Item = Snapshot> + '_ {
        let within = |index: usize| (index < self.row().end).then_some(index);
        std::iter::successors(within(self.index + 1), move |&index| within(self.rows[index].end))
            .map(|index| self.at(index))
    }

    /// This node and all its descendants, parents first.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Snapshot> + '_ {
        (self.index..self.row().end).map(|index| self.at(index))
    }

    /// The first node with this name, looking at this one and then its descendants.
    pub fn find(&self, name: &str) -> Option<Snapshot> {
        self.iter().find(|node| node.name() == name)
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Where each ancestor of the current row ends, outermost first.
        let mut ends: Vec<usize> = Vec::new();
        for row in &self.rows[self.index..self.row().end] {
            let depth = row.depth - self.depth();
            ends.truncate(depth);
            if let Some(&parent_end) = ends.last() {
                f.write_char('\n')?;
                for pair in ends.windows(2).take(MAX_INDENT) {
                    f.write_str(if pair[1] < pair[0] { "│  " } else { "   " })?;
                }
                f.write_str(if row.end < parent_end { "├─ " } else { "└─ " })?;
                if depth > MAX_INDENT + 1 {
                    write!(f, "[depth {depth}] ")?;
                }
            }
            ends.push(row.end);
            write_escaped(f, &row.name)?;
            let age = Duration::from_millis(row.age_ms);
            write!(f, " ({}, {}, {age:?}) ", row.kind, row.state)?;
            write_escaped(f, &row.location)?;
        }
        Ok(())
    }
}

/// Names may come from users, and must not be able to break lines or steer a terminal.
fn write_escaped(f: &mut fmt::Formatter<'_>, text: &str) -> fmt::Result {
    text.chars().try_for_each(|c| {
        if c.is_control() { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
    })
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(feature = "serde")]
mod stored {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{Row, Snapshot};

    const VERSION: u32 = 1;

    #[derive(Serialize, Deserialize)]
    struct Stored {
        version: u32,
        nodes: Vec<Row>,
    }

    impl Serialize for Snapshot {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let rows = self.rows[self.index..self.row().end].iter();
            let nodes = rows.map(|row| Row { depth: row.depth - self.depth(), ..row.clone() });
            Stored { version: VERSION, nodes: nodes.collect() }.serialize(serializer)
        }
    }

    impl<'de> Deserialize<'de> for Snapshot {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            let Stored { version, nodes } = Stored::deserialize(deserializer)?;
            if version != VERSION {
                return Err(Error::custom(format!("unknown snapshot version {version}")));
            }
            let is_tree = nodes.first().is_some_and(|top| top.depth == 0)
                && nodes.windows(2).all(|pair| (1..=pair[0].depth + 1).contains(&pair[1].depth));
            if !is_tree {
                return Err(Error::custom("the depths of a snapshot's nodes do not form one tree"));
            }
            Ok(Snapshot::from_rows(nodes))
        }
    }
}
