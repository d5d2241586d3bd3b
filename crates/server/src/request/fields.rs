//! Takes a JSON object apart key by key, so that every fault has a name and no key is dropped unsaid.

use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::journal::{Journal, quoted};
use crate::refusal::{Refusal, Result};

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

    /// The object's own full name.
    pub fn own_name(&self) -> &str {
        self.prefix.trim_end_matches('.')
    }

    /// For a reader that removes what it knows.
    pub fn left(&mut self) -> &mut Map<String, Value> {
        &mut self.left
    }

    /// The first of several spellings that is present, or else the first. The others are dropped.
    pub fn spelling<'a>(&mut self, keys: &[&'a str]) -> &'a str {
        let found = keys.iter().copied().find(|key| self.left.contains_key(*key)).unwrap_or(keys[0]);
        self.left.retain(|key, _| key == found || !keys.contains(&key.as_str()));
        found
    }

    pub fn value(&mut self, key: &str) -> Option<Value> {
        self.left.shift_remove(key)
    }

    /// Fails if the key is absent, and leaves it.
    pub fn require(&self, key: &str) -> Result<()> {
        self.left.get(key).map(drop).ok_or_else(|| Refusal::invalid(&self.name(key), "is required"))
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let read = self.value(key).map(serde_json::from_value).transpose();
        read.map_err(|cause| Refusal::invalid(&self.name(key), "is malformed").quoting(cause))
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

    pub fn object_if_given(&mut self, key: &str) -> Result<Option<Self>> {
        self.value(key).map(|value| Self::of(&self.name(key), value)).transpose()
    }

    /// A list of objects, which is empty if it is absent.
    pub fn objects(&mut self, key: &str) -> Result<Vec<Self>> {
        let name = self.name(key);
        let Value::Array(items) = self.value(key).unwrap_or(Value::Array(Vec::new())) else {
            return Err(Refusal::invalid(&name, "must be a list"));
        };
        items.into_iter().enumerate().map(|(index, item)| Self::of(&format!("{name}[{index}]"), item)).collect()
    }

    /// A form's fields arrive as text, which vLLM takes.
    pub fn number(&mut self, key: &str) -> Result<Option<f64>> {
        let read =
            |value: Value| value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|it| it.is_finite());
        self.value(key)
            .map(|value| read(value).ok_or_else(|| Refusal::invalid(&self.name(key), "must be a number")))
            .transpose()
    }

    pub fn within(&mut self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        match self.number(key)? {
            Some(value) if !range.contains(&value) => {
                let fault = format!("is {value}, but must be from {} to {}", range.start(), range.end());
                Err(Refusal::invalid(&self.name(key), fault))
            }
            value => Ok(value),
        }
    }

    pub fn count(&mut self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let number = self.within(key, *range.start() as f64..=*range.end() as f64)?;
        number.map(|number| self.whole(key, number)).transpose()
    }

    /// A count for which any number below 0 means no limit, and gives `usize::MAX`.
    pub fn limit(&mut self, key: &str) -> Result<Option<usize>> {
        self.number(key)?.map(|number| if number < 0.0 { Ok(usize::MAX) } else { self.whole(key, number) }).transpose()
    }

    /// Some languages write 100 as `100.0`.
    fn whole(&self, key: &str, number: f64) -> Result<usize> {
        let fault = || Refusal::invalid(&self.name(key), "must be a whole number");
        (number.fract() == 0.0).then_some(number as usize).ok_or_else(fault)
    }

    /// For a parameter that is honoured only at the values that ask for nothing new.
    pub fn only(&mut self, key: &str, allowed: &[Value]) -> Result<()> {
        let is_same = |a: &Value, b: &Value| a == b || a.is_number() && a.as_f64() == b.as_f64();
        if self.value(key).is_none_or(|value| allowed.iter().any(|allowed| is_same(&value, allowed))) {
            return Ok(());
        }
        let listed = allowed.iter().map(Value::to_string).collect::<Vec<_>>().join(" or ");
        let exception = if listed.is_empty() { listed } else { format!(", except as {listed}") };
        Err(Refusal::unsupported(&self.name(key), exception))
    }

    /// Names in the log, once, each field that was not taken.
    pub fn finish(self, journal: &Journal) {
        for key in self.left.keys() {
            journal.once(format!("the request field `{}` is ignored", quoted(&self.name(key))));
        }
    }
}
