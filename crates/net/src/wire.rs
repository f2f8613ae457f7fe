//! A simulation's stand-in for the network.

use crate::{Response, Trouble};
use std::{cell::RefCell, pin::Pin, rc::Rc};

/// What a request meets.
pub type Passage = Pin<Box<dyn Future<Output = Result<Response, Trouble>> + Send>>;
type Wire = Rc<dyn Fn(reqwest::Request) -> Passage>;

thread_local! {
    static WIRE: RefCell<Option<Wire>> = const { RefCell::new(None) };
}

/// From now on, `wire` answers every request that this thread makes.
pub fn replace(wire: impl Fn(reqwest::Request) -> Passage + 'static) {
    WIRE.set(Some(Rc::new(wire)));
}

pub(crate) fn intercept(request: &reqwest::Request) -> Option<Passage> {
    Some(WIRE.with_borrow(Clone::clone)?(request.try_clone()?))
}
