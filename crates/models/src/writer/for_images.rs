//! The operations of image towers, and the places where their rows enter a decoder.

use super::Writer;
use crate::names::Name;
use crate::program::{Op, Value};
use crate::shape::Heads;

impl Writer<'_> {
    /// Marks the next place where a tower's rows may be added.
    pub fn inlet(&self, residual: Value) -> Value {
        self.page.borrow_mut().inlets.push(residual);
        residual
    }

    /// Ends a tower.
    pub fn outlets(&self, results: Vec<Value>) {
        self.page.borrow_mut().outlets = results;
    }

    pub fn stretch(&self, name: Name, table_rows: usize) -> Value {
        if table_rows.isqrt().pow(2) != table_rows || table_rows == 0 {
            self.refuse(format!("a position table of {table_rows} rows is not square"));
        }
        self.push(Op::Stretch(self.weight(name, &[table_rows, self.shape.hidden])), self.shape.hidden)
    }

    /// Of each `group` rows together.
    pub fn layer_norm(&self, input: Value, name: Name, group: usize) -> Value {
        let run = group * self.width(input);
        self.push(Op::LayerNorm(input, self.norm_of(name, run), self.bias(name, &[run])), self.width(input))
    }

    /// Of each `group` rows together, whose result is `rows` wide.
    pub fn linear_of_groups(&self, input: Value, name: Name, rows: usize, has_bias: bool, group: usize) -> Value {
        if !rows.is_multiple_of(group) {
            self.refuse(format!("a result of {rows} channels cannot be shared among {group} patches"));
        }
        let linear = self.matrix(name, rows, group * self.width(input), has_bias);
        self.push(Op::Linear(input, linear), rows / group)
    }

    pub fn attend_all(&self, inputs: [Value; 3], heads: Heads) -> Value {
        self.push(Op::AttendAll(inputs, heads), heads.output_width())
    }
}
