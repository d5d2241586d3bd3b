//! Typed, range-checked access to a config's or a GGUF's key-value pairs.

use std::cell::RefCell;
use std::collections::HashSet;

use serde_json::{Map, Value};
use tare_hub::{Error, Result};

/// A null counts as absent. A value of the wrong type is an error, never a default.
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub file: &'a str,
    pub map: &'a Map<String, Value>,
    /// Put before every key: a GGUF's `qwen3.`.
    pub prefix: &'a str,
    /// Gains each key that is looked up, with its prefix. The keys that are left are those that no reader knows.
    pub looked_up: Option<&'a RefCell<HashSet<String>>>,
}

impl<'a> Fields<'a> {
    pub fn new(file: &'a str, map: &'a Map<String, Value>) -> Self {
        Self { file, map, prefix: "", looked_up: None }
    }

    pub fn get(&self, key: &str) -> Option<&'a Value> {
        let key = format!("{}{key}", self.prefix);
        let value = self.map.get(&key).filter(|value| !value.is_null());
        if let Some(looked_up) = self.looked_up {
            looked_up.borrow_mut().insert(key);
        }
        value
    }

    pub fn wrong(&self, key: &str, wanted: &str) -> Error {
        let found: String = self.get(key).unwrap_or(&Value::Null).to_string().chars().take(60).collect();
        Error::invalid(self.file, format!("`{}{key}` is {found}, but must be {wanted}", self.prefix))
    }

    pub fn absent(&self, key: &str) -> Error {
        Error::invalid(self.file, format!("`{}{key}` is missing", self.prefix))
    }

    fn typed<T>(&self, key: &str, wanted: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.get(key).map(|value| convert(value).ok_or_else(|| self.wrong(key, wanted))).transpose()
    }

    /// A whole number from 0 to `most`.
    pub fn count(&self, key: &str, most: usize) -> Result<Option<usize>> {
        self.typed(key, &format!("a whole number from 0 to {most}"), |value| whole(value, most))
    }

    /// A whole number from 1 to `most`.
    pub fn size(&self, key: &str, most: usize) -> Result<Option<usize>> {
        self.typed(key, &format!("a whole number from 1 to {most}"), |value| whole(value, most).filter(|&n| n > 0))
    }

    pub fn required(&self, key: &str, most: usize) -> Result<usize> {
        self.size(key, most)?.ok_or_else(|| self.absent(key))
    }

    /// The value of the first of several spellings that is present.
    pub fn count_of(&self, keys: &[&str], most: usize) -> Result<Option<usize>> {
        keys.iter().find(|key| self.get(key).is_some()).map_or(Ok(None), |key| self.count(key, most))
    }

    /// A list of whole numbers, or one alone.
    pub fn counts(&self, key: &str, most: usize) -> Result<Option<Vec<usize>>> {
        self.typed(key, &format!("whole numbers from 0 to {most}"), |value| match value {
            Value::Array(items) => items.iter().map(|item| whole(item, most)).collect(),
            one => whole(one, most).map(|n| vec![n]),
        })
    }

    /// A list of `length` whole numbers, in all their 64 bits.
    pub fn wide(&self, key: &str, length: usize) -> Result<Vec<u64>> {
        let numbers = |value: &Value| value.as_array()?.iter().map(Value::as_u64).collect::<Option<Vec<_>>>();
        let wanted = format!("a list of {length} whole numbers");
        self.typed(key, &wanted, |value| numbers(value).filter(|all| all.len() == length))?
            .ok_or_else(|| self.absent(key))
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", Value::as_f64)
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number above 0", |value| value.as_f64().filter(|&n| n > 0.0))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn list(&self, key: &str) -> Result<Option<&'a [Value]>> {
        self.typed(key, "a list", |value| value.as_array().map(Vec::as_slice))
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        self.typed(key, "an object", |value| value.as_object().map(|map| Self::new(self.file, map)))
    }
}

/// Some writers spell 4096 as `4096.0`.
fn whole(value: &Value, most: usize) -> Option<usize> {
    value.as_f64().filter(|&n| n >= 0.0 && n <= most as f64 && n.fract() == 0.0).map(|n| n as usize)
}
