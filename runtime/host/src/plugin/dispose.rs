//! Dropping a plugin's values, one at a time, so that one destructor's panic spares the others.

pub(super) fn dispose<T>(value: T) {
    crate::base::dispose("a plugin, or of something that it registered,", value);
}
