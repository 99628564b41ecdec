//! Which line of the user's program the library is working for.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;

// This is not in the context, because errors name it and the context has errors.
thread_local! {
    static CURRENT: Cell<Option<Call>> = const { Cell::new(None) };
}

/// A call into the library: the function's name and the line that called it.
///
/// Operators are built from other operators, so the outermost call is the one that errors and
/// traces name. A function that runs a user's closure must not keep a call open around it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    name: &'static str,
    site: &'static Location<'static>,
}

impl Call {
    /// Opens a call on this thread, unless one is open already.
    #[track_caller]
    #[inline]
    pub fn enter(name: &'static str) -> CallGuard {
        let outer = CURRENT.get();
        if outer.is_none() {
            CURRENT.set(Some(Call { name, site: Location::caller() }));
        }
        CallGuard { outer, thread_bound: PhantomData }
    }

    /// Puts `call` in place of the open call, as backward does for each operator that it revisits.
    pub fn resume(call: Option<Call>) -> CallGuard {
        CallGuard { outer: CURRENT.replace(call), thread_bound: PhantomData }
    }

    /// The call that is open on this thread.
    #[inline]
    pub fn current() -> Option<Call> {
        CURRENT.get()
    }

    /// The name of the function that was called.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The line that called it.
    pub fn site(&self) -> &'static Location<'static> {
        self.site
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}:{}", self.name, self.site.file(), self.site.line())
    }
}

/// Keeps a [`Call`] open until it is dropped.
#[must_use = "the call ends when the guard is dropped"]
#[derive(Debug)]
pub struct CallGuard {
    outer: Option<Call>,
    thread_bound: PhantomData<*const ()>,
}

impl Drop for CallGuard {
    #[inline]
    fn drop(&mut self) {
        CURRENT.set(self.outer);
    }
}
