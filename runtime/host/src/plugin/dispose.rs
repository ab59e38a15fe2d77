//! Dropping a plugin's values. The last handle often goes on the fiber that rebuilds, and a panic
//! there would leave the location without plugins for good.

pub(super) fn dispose<T>(value: T) {
    crate::base::dispose("a plugin, or of something that it registered,", value);
}
