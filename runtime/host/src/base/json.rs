use std::cell::Cell;
use std::fmt;

use serde::Deserializer;
use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};

/// Checks that `json` starts with a well-formed value that has at most `max_values` keys and
/// values.
///
/// Call it before parsing untrusted JSON. It keeps nothing in memory, whereas parsing takes on the
/// order of a hundred bytes per value.
pub fn check_json(json: &[u8], max_values: usize) -> Result<(), serde_json::Error> {
    let counter = Counter { count: &Cell::new(0), limit: max_values };
    counter.deserialize(&mut serde_json::Deserializer::from_slice(json))
}

/// Reads a value and keeps nothing of it. A key counts as a value.
#[derive(Clone, Copy)]
struct Counter<'a> {
    count: &'a Cell<usize>,
    limit: usize,
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.count.replace(self.count.get() + 1) == self.limit {
            return Err(Error::custom(format!("it has more than {} JSON values", self.limit)));
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while fields.next_entry_seed(self, self)?.is_some() {}
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, _: i64) -> Result<(), E> {
        Ok(())
    }

    fn visit_u64<E>(self, _: u64) -> Result<(), E> {
        Ok(())
    }

    fn visit_f64<E>(self, _: f64) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E>(self, _: &str) -> Result<(), E> {
        Ok(())
    }
}
