//! PTX as a syntax tree. This layer knows the grammar and gives no instruction a meaning.
//!
//! A module is parsed in two stages: [`Module::parse`] reads declarations and skips function bodies, and
//! [`Module::body`] parses one body when its kernel is first wanted.

mod body;
mod lexer;
mod module;
mod types;

use std::collections::HashMap;

pub use types::{Space, Type};

use crate::arch::Target;

pub struct Module {
    text: String,
    pub target: Target,
    pub variables: Vec<Variable>,
    pub functions: HashMap<String, Function>,
}

impl Module {
    /// The text of a line, counted from 1, for messages.
    pub fn line(&self, number: u32) -> String {
        let line = self.text.lines().nth(number as usize - 1).unwrap_or_default();
        line.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}

/// An `.entry` or a `.func` that has a body.
#[derive(Default)]
pub struct Function {
    pub is_kernel: bool,
    pub parameters: Vec<Variable>,
    pub results: Vec<Variable>,
    /// The product of `.maxntid`.
    pub max_threads: Option<u32>,
    /// `.reqntid`.
    pub required_block: Option<[u32; 3]>,
    /// `.maxnreg`.
    pub max_registers: Option<u32>,
    /// `.reqnctapercluster`.
    pub required_cluster: Option<[u32; 3]>,
    /// `.explicitcluster`.
    pub needs_cluster: bool,
    /// `.maxclusterrank`.
    pub max_cluster_size: Option<u32>,
    body: lexer::Position,
}

/// A declaration in any state space but the registers.
pub struct Variable {
    pub name: String,
    pub space: Space,
    pub align: u32,
    /// Zero for an array of unstated length, which is how dynamic shared memory is declared.
    pub bytes: u32,
    /// The leading bytes; the rest are zero.
    pub initial: Vec<u8>,
}

pub enum Statement<'a> {
    /// `{ ... }`, which scopes names and labels.
    Block(Vec<Statement<'a>>),
    Label(&'a str),
    /// `name: .branchtargets a, b;`
    BranchTargets {
        name: &'a str,
        labels: Vec<&'a str>,
    },
    /// One register, or with a count the family `name0`, `name1` and so on.
    Registers {
        ty: Type,
        name: &'a str,
        count: Option<u32>,
    },
    Variable(Variable),
    /// `.pragma "used_bytes_mask N"`: the next load was widened by the compiler, and only these bytes matter.
    UsedBytes(u32),
    Instruction(Instruction<'a>),
}

pub struct Instruction<'a> {
    pub line: u32,
    /// A [`Operand::Name`] or [`Operand::Not`].
    pub guard: Option<Operand<'a>>,
    /// The opcode with its modifiers, such as `ld.global.v4.b32`.
    pub mnemonic: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operand<'a> {
    /// A register, variable, label or function.
    Name(&'a str),
    /// `!p`
    Not(&'a str),
    /// `d|p`
    Pair(&'a str, &'a str),
    Literal(Literal),
    /// `[base + offset]`
    Address {
        base: &'a str,
        offset: i64,
    },
    /// `[map + offset, {x, y}]`
    Tensor {
        map: Box<Operand<'a>>,
        coordinates: Box<Operand<'a>>,
    },
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `(a, b)`, in a call.
    List(Vec<Operand<'a>>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Literal {
    Integer(u64),
    /// `0f3F800000`, as bits.
    Single(u32),
    /// `0d3FF0000000000000` or `1.0`.
    Double(f64),
}

impl Literal {
    /// The literal's bits as a value of type `ty`, if it can be one.
    pub fn bits(self, ty: Type) -> Option<u64> {
        match (self, ty) {
            (Self::Integer(_), Type::F32 | Type::F64) => None,
            (Self::Integer(value), _) => Some(value),
            (Self::Single(bits), Type::F32 | Type::B32) => Some(bits.into()),
            (Self::Single(bits), Type::F64) => Some(f64::from(f32::from_bits(bits)).to_bits()),
            (Self::Double(value), Type::F32) => Some((value as f32).to_bits().into()),
            (Self::Double(value), Type::F64 | Type::B64) => Some(value.to_bits()),
            _ => None,
        }
    }
}
