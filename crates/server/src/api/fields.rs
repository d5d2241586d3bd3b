//! Takes a JSON object apart key by key, so that every fault has a name and no key is dropped unseen.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Refusal, Result};

pub struct Fields {
    /// What stands before a key in its full name: empty, or ending in a dot.
    prefix: String,
    left: Map<String, Value>,
}

impl Fields {
    /// A null counts as absent.
    pub fn new(prefix: String, mut left: Map<String, Value>) -> Self {
        left.retain(|_, value| !value.is_null());
        Self { prefix, left }
    }

    /// `value` must be an object, and `name` is its full name.
    pub fn of(name: &str, value: Value) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self::new(format!("{name}."), map)),
            _ => Err(Refusal::invalid(name, "must be an object")),
        }
    }

    pub fn name(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    pub fn value(&mut self, key: &str) -> Option<Value> {
        self.left.shift_remove(key)
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let read = self.value(key).map(serde_json::from_value).transpose();
        read.map_err(|cause| Refusal::invalid(&self.name(key), format!("is malformed: {cause}")))
    }

    pub fn need<T: DeserializeOwned>(&mut self, key: &str) -> Result<T> {
        self.take(key)?.ok_or_else(|| Refusal::invalid(&self.name(key), "is required"))
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        Ok(self.take(key)?.unwrap_or(false))
    }

    pub fn object(&mut self, key: &str) -> Result<Self> {
        Self::of(&self.name(key), self.value(key).unwrap_or_else(|| Map::new().into()))
    }

    pub fn within<T>(&mut self, key: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + Display + PartialOrd,
    {
        match self.take(key)? {
            Some(value) if !range.contains(&value) => {
                let fault = format!("is {value}, but must be from {} to {}", range.start(), range.end());
                Err(Refusal::invalid(&self.name(key), fault))
            }
            value => Ok(value),
        }
    }

    /// For a parameter that is honoured only at the values that ask for nothing new.
    pub fn only(&mut self, key: &str, allowed: &[Value]) -> Result<()> {
        if self.value(key).is_none_or(|value| allowed.contains(&value)) {
            return Ok(());
        }
        let allowed = allowed.iter().map(Value::to_string).collect::<Vec<_>>().join(" or ");
        Err(Refusal::unsupported(&self.name(key), format!(", except as {allowed}")))
    }

    /// Refuses whatever was not taken.
    pub fn finish(self) -> Result<()> {
        self.left.keys().next().map_or(Ok(()), |key| Err(Refusal::unsupported(&self.name(key), "")))
    }
}
