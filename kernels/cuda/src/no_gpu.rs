//! The GPUs of a build without the `cuda` feature: none.

use crate::{Card, Driver, Unavailable};

pub fn card(_: usize) -> Result<Card, Unavailable> {
    Err(Unavailable::NotBuilt)
}

pub fn card_at_work(_: usize) -> Result<Card, Unavailable> {
    Err(Unavailable::NotBuilt)
}

pub fn open(_: usize) -> Result<Box<dyn Driver>, Unavailable> {
    Err(Unavailable::NotBuilt)
}
