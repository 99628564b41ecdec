//! Thread-local settings that hold for the length of a closure.

use std::cell::RefCell;
use std::thread::LocalKey;

pub(crate) type Setting<T> = LocalKey<RefCell<T>>;

/// Runs `body` with `value` in `setting`, and gives back what `body` left there. The old value
/// returns even if `body` panics.
pub(crate) fn with<T, R>(
    setting: &'static Setting<T>,
    value: T,
    body: impl FnOnce() -> R,
) -> (R, T) {
    struct Restore<'a, T: 'static>(&'static Setting<T>, &'a mut T);

    impl<T> Drop for Restore<'_, T> {
        fn drop(&mut self) {
            self.0.with_borrow_mut(|current| std::mem::swap(current, self.1));
        }
    }

    let mut other = setting.replace(value);
    let restore = Restore(setting, &mut other);
    let result = body();
    drop(restore);
    (result, other)
}
