//! Parses the body of one function into statements.

use super::lexer::Lexer;
use super::module::{directive, variable};
use super::{Function, Instruction, Module, Operand, Statement, Type};
use crate::error::Result;

impl Module {
    pub fn body(&self, function: &Function) -> Result<Vec<Statement<'_>>> {
        block(&mut Lexer::new(&self.text, function.body))
    }
}

fn block<'a>(lexer: &mut Lexer<'a>) -> Result<Vec<Statement<'a>>> {
    lexer.expect(b'{')?;
    let mut statements = Vec::new();
    while !lexer.eat(b'}') {
        match lexer.peek() {
            Some(b'{') => statements.push(Statement::Block(block(lexer)?)),
            Some(b'.') => declaration(lexer, &mut statements)?,
            Some(b';') => lexer.expect(b';')?,
            _ => statements.push(instruction_or_label(lexer)?),
        }
    }
    Ok(statements)
}

fn declaration<'a>(lexer: &mut Lexer<'a>, statements: &mut Vec<Statement<'a>>) -> Result {
    match lexer.peek_word() {
        ".loc" => lexer.skip_line(),
        ".local" | ".shared" | ".param" => statements.push(Statement::Variable(variable(lexer)?)),
        ".pragma" => {
            lexer.word()?;
            if let Some(mask) = lexer.string()?.strip_prefix("used_bytes_mask ") {
                let mask = mask.strip_prefix("0x").map_or_else(|| mask.parse(), |hex| u32::from_str_radix(hex, 16));
                statements.push(Statement::UsedBytes(mask.map_err(|_| lexer.error("the mask is not a number"))?));
            }
        }
        word if word.starts_with(".reg") => {
            // Inline assembly often leaves out the space: `.reg.b32`.
            lexer.word()?;
            let ty = word.strip_prefix(".reg.").map_or_else(|| directive(lexer, Type::named), Type::named);
            let ty = ty.ok_or_else(|| lexer.error("this register type is not implemented"))?;
            statements.extend(lexer.list(b';', |lexer| registers(lexer, ty))?);
        }
        _ => return Err(lexer.error("this directive is not implemented")),
    }
    Ok(())
}

fn registers<'a>(lexer: &mut Lexer<'a>, ty: Type) -> Result<Statement<'a>> {
    let name = lexer.word()?;
    let count = lexer.eat(b'<').then(|| lexer.integer()).transpose()?;
    if count.is_some() {
        lexer.expect(b'>')?;
    }
    Ok(Statement::Registers { ty, name, count })
}

fn instruction_or_label<'a>(lexer: &mut Lexer<'a>) -> Result<Statement<'a>> {
    let line = lexer.line();
    let guard = lexer.eat(b'@').then(|| operand(lexer)).transpose()?;
    let mnemonic = lexer.word()?;
    if guard.is_none() && lexer.eat(b':') {
        if lexer.eat_word(".branchtargets") {
            return Ok(Statement::BranchTargets { name: mnemonic, labels: lexer.list(b';', Lexer::word)? });
        }
        return Ok(Statement::Label(mnemonic));
    }
    Ok(Statement::Instruction(Instruction { line, guard, mnemonic, operands: lexer.list(b';', operand)? }))
}

fn operand<'a>(lexer: &mut Lexer<'a>) -> Result<Operand<'a>> {
    Ok(if matches!(lexer.peek(), Some(b'-' | b'0'..=b'9')) {
        Operand::Literal(lexer.literal()?)
    } else if lexer.eat(b'{') {
        Operand::Vector(lexer.list(b'}', operand)?)
    } else if lexer.eat(b'(') {
        Operand::List(lexer.list(b')', operand)?)
    } else if lexer.eat(b'!') {
        Operand::Not(lexer.word()?)
    } else if lexer.eat(b'[') {
        let base = lexer.word()?;
        let offset = if lexer.eat(b'+') || lexer.peek() == Some(b'-') { lexer.integer()? } else { 0 };
        let address = Operand::Address { base, offset };
        let coordinates = lexer.eat(b',').then(|| operand(lexer)).transpose()?;
        lexer.expect(b']')?;
        match coordinates {
            Some(coordinates) => Operand::Tensor { map: address.into(), coordinates: coordinates.into() },
            None => address,
        }
    } else {
        let name = lexer.word()?;
        if lexer.eat(b'|') { Operand::Pair(name, lexer.word()?) } else { Operand::Name(name) }
    })
}
