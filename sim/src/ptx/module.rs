//! Parses the top level of a module: its target, variables and function signatures.

use std::collections::HashMap;

use super::lexer::{Lexer, Position};
use super::{Function, Module, Space, Type, Variable};
use crate::arch::Target;
use crate::error::Result;

impl Module {
    pub fn parse(text: String) -> Result<Self> {
        let mut lexer = Lexer::new(&text, Position::default());
        let (mut target, mut variables, mut functions) = (None, Vec::new(), HashMap::new());
        while lexer.peek().is_some() {
            match lexer.peek_word() {
                ".version" | ".file" => lexer.skip_line(),
                ".visible" | ".extern" | ".weak" => drop(lexer.word()?),
                ".entry" | ".func" => functions.extend(function(&mut lexer)?),
                ".global" | ".shared" | ".const" => {
                    variables.push(variable(&mut lexer)?);
                    lexer.expect(b';')?;
                }
                ".target" => {
                    lexer.word()?;
                    target = Some(Target::parse(lexer.peek_word()).ok_or_else(|| lexer.error("unknown target"))?);
                    lexer.skip_line();
                }
                ".address_size" => {
                    lexer.word()?;
                    if !lexer.eat_word("64") {
                        return Err(lexer.error("only 64-bit addresses are implemented"));
                    }
                }
                ".section" => {
                    lexer.word()?;
                    lexer.word()?;
                    lexer.skip_block()?;
                }
                _ => return Err(lexer.error("this directive is not implemented")),
            }
        }
        let target = target.ok_or_else(|| lexer.error("the module has no .target"))?;
        Ok(Self { text, target, variables, functions })
    }
}

/// Parses a signature and skips the body. A prototype has none, and yields nothing.
fn function(lexer: &mut Lexer) -> Result<Option<(String, Function)>> {
    let parameters = |lexer: &mut Lexer| if lexer.eat(b'(') { lexer.list(b')', variable) } else { Ok(Vec::new()) };
    let is_kernel = lexer.word()? == ".entry";
    let results = parameters(lexer)?;
    let name = lexer.word()?.to_owned();
    let mut function = Function { is_kernel, results, parameters: parameters(lexer)?, ..Function::default() };
    while lexer.peek() != Some(b'{') {
        if lexer.eat(b';') {
            return Ok(None);
        } else if lexer.eat_word(".maxntid") {
            function.max_threads = Some(dimensions(lexer)?.into_iter().fold(1, u32::saturating_mul));
        } else if lexer.eat_word(".reqntid") {
            function.required_block = Some(dimensions(lexer)?);
        } else if lexer.eat_word(".reqnctapercluster") {
            function.required_cluster = Some(dimensions(lexer)?);
        } else if lexer.eat_word(".explicitcluster") {
            function.needs_cluster = true;
        } else if lexer.eat_word(".maxclusterrank") {
            function.max_cluster_size = Some(lexer.integer()?);
        } else if lexer.eat_word(".maxnreg") {
            function.max_registers = Some(lexer.integer()?);
        } else if lexer.eat_word(".minnctapersm") {
            // It steers ptxas; its effect arrives as the cubin's register count.
            lexer.integer::<u32>()?;
        } else if !lexer.eat_word(".noreturn") {
            return Err(lexer.error("this function directive is not implemented"));
        }
    }
    function.body = lexer.position;
    lexer.skip_block()?;
    Ok(Some((name, function)))
}

fn dimensions(lexer: &mut Lexer) -> Result<[u32; 3]> {
    let mut sizes = [lexer.integer()?, 1, 1];
    for size in &mut sizes[1..] {
        if lexer.eat(b',') {
            *size = lexer.integer()?;
        }
    }
    Ok(sizes)
}

/// Parses `.space [.align N] .type name[N] [= initialiser]`.
pub(super) fn variable(lexer: &mut Lexer) -> Result<Variable> {
    let space = directive(lexer, Space::named).ok_or_else(|| lexer.error("expected a state space"))?;
    let align = alignment(lexer)?;
    let ty = directive(lexer, Type::named).filter(|&ty| ty != Type::Pred);
    let ty = ty.ok_or_else(|| lexer.error("this type is not implemented"))?;
    if lexer.eat_word(".ptr") {
        // What follows describes the memory pointed to, and is only a hint.
        directive(lexer, Space::named);
        alignment(lexer)?;
    }
    let name = lexer.word()?.to_owned();

    let mut bytes = ty.bytes();
    while lexer.eat(b'[') {
        let length = if lexer.peek() == Some(b']') { 0 } else { lexer.integer()? };
        bytes = bytes.checked_mul(length).ok_or_else(|| lexer.error("the array is too large"))?;
        lexer.expect(b']')?;
    }

    let mut initial = Vec::new();
    if lexer.eat(b'=') {
        let values = if lexer.eat(b'{') { lexer.list(b'}', Lexer::literal)? } else { vec![lexer.literal()?] };
        for value in values {
            let bits = value.bits(ty).ok_or_else(|| lexer.error("an initialiser has the wrong type"))?;
            initial.extend(&bits.to_le_bytes()[..ty.bytes() as usize]);
        }
        bytes = bytes.max(initial.len() as u32);
    }
    Ok(Variable { name, space, align: align.unwrap_or(ty.bytes()), bytes, initial })
}

fn alignment(lexer: &mut Lexer) -> Result<Option<u32>> {
    match lexer.eat_word(".align").then(|| lexer.integer::<u32>()).transpose()? {
        Some(align) if !align.is_power_of_two() => Err(lexer.error("an alignment must be a power of two")),
        align => Ok(align),
    }
}

/// Takes the next word if it is a dot and a name that `parse` knows.
pub(super) fn directive<T>(lexer: &mut Lexer, parse: fn(&str) -> Option<T>) -> Option<T> {
    let value = parse(lexer.peek_word().strip_prefix('.')?)?;
    lexer.word().ok().map(|_| value)
}
