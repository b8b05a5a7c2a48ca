//! The lines of a job file, however an editor saved it.

use std::borrow::Cow;

/// What Windows-1252 has where Latin-1 has control characters.
const WINDOWS_1252: &str = "€\u{81}‚ƒ„…†‡ˆ‰Š‹Œ\u{8d}Ž\u{8f}\u{90}‘’“”•–—˜™š›œ\u{9d}žŸ";

pub struct Decoded {
    pub text: String,
    /// It was not Unicode, so its accents are a guess.
    pub is_guessed: bool,
}

/// An error is the line with the first bytes that cannot be read.
pub fn decode(bytes: &[u8]) -> Result<Decoded, usize> {
    // Text has no NULs, but every ASCII character has one in UTF-16.
    let nuls = |parity| bytes.iter().skip(parity).step_by(2).take(1024).filter(|&&byte| byte == 0).count();
    let unit: Option<fn([u8; 2]) -> u16> = match (bytes, [nuls(0), nuls(1)]) {
        ([0xff, 0xfe, ..], _) => Some(u16::from_le_bytes),
        ([0xfe, 0xff, ..], _) => Some(u16::from_be_bytes),
        (_, [even, odd]) if 8 * even.max(odd) > bytes.len().min(2048) => {
            Some(if odd > even { u16::from_le_bytes } else { u16::from_be_bytes })
        }
        _ => None,
    };
    let after = |good: &str| good.matches('\n').count() + 1;
    if let Some(unit) = unit {
        let (units, mut text) = (bytes.as_chunks().0, String::new());
        let units = &units[..start_of_ascii(units, unit)];
        for c in char::decode_utf16(units.iter().copied().map(unit)) {
            text.push(c.map_err(|_| after(&text))?);
        }
        return if 2 * units.len() == bytes.len() {
            Ok(Decoded { text, is_guessed: false })
        } else {
            Err(after(&text))
        };
    }
    if let Some(nul) = bytes.iter().position(|&byte| byte == 0) {
        return Err(after(&String::from_utf8_lossy(&bytes[..nul])));
    }
    match String::from_utf8_lossy(bytes) {
        Cow::Borrowed(text) => Ok(Decoded { text: text.into(), is_guessed: false }),
        // With some UTF-8 in it, it is damaged or mixed, and no guess would be right throughout.
        Cow::Owned(_) if bytes.utf8_chunks().any(|chunk| !chunk.valid().is_ascii()) => {
            Err(after(bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())))
        }
        Cow::Owned(_) => {
            let table = Vec::from_iter(WINDOWS_1252.chars());
            let special = |byte: u8| table.get(usize::from(byte.checked_sub(0x80)?)).copied();
            Ok(Decoded {
                text: bytes.iter().map(|&byte| special(byte).unwrap_or(byte.into())).collect(),
                is_guessed: true,
            })
        }
    }
}

/// Where bytes that are not UTF-16 begin, or else the end. PowerShell's `>>` mixes the two, and any two letters would pass
/// for a Chinese character.
fn start_of_ascii(units: &[[u8; 2]], unit: fn([u8; 2]) -> u16) -> usize {
    const RUN: usize = 4;
    let is_words = |run: &[[u8; 2]]| {
        let bytes = run.as_flattened();
        bytes.contains(&b' ') && bytes.iter().all(|byte| byte.is_ascii_lowercase() || *byte == b' ')
    };
    // CRLF as one unit is no character.
    let line_end = units.iter().position(|&bytes| unit(bytes) == 0x0a0d);
    units.windows(RUN).position(is_words).into_iter().chain(line_end).min().unwrap_or(units.len())
}

/// Those that are not blank, each with its number as an editor shows it. Files that were joined have marks inside.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> + Clone {
    let all = text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'));
    let trimmed = all
        .map(|line| line.trim_matches(|c: char| c.is_whitespace() || ['\u{feff}', '\u{200b}', '\u{1a}'].contains(&c)));
    (1..).zip(trimmed).filter(|(_, line)| !line.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Vec<(usize, String)> {
        lines(&decode(bytes).unwrap().text).map(|(number, line)| (number, line.into())).collect()
    }

    #[test]
    fn every_way_of_saving_a_file_gives_the_same_lines() {
        let text = "a café\r\n\r\n  5 € – “so” \r\n";
        let wide = |text: &str, bytes: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(bytes));
        let marked = format!("\u{feff}{text}");
        for bytes in [
            text.into(),
            marked.clone().into(),
            text.replace("\r\n", "\r").into(),
            text.replace("\r\n", "\r\r\n").into(),
            wide(&marked, u16::to_le_bytes),
            wide(&marked, u16::to_be_bytes),
            wide(text, u16::to_le_bytes),
            wide(text, u16::to_be_bytes),
            b"a caf\xe9\n\n5 \x80 \x96 \x93so\x94".into(),
        ] {
            assert_eq!(read(&bytes), [(1, "a café".into()), (3, "5 € – “so”".into())], "{bytes:?}");
        }
    }

    #[test]
    fn damage_is_found_by_its_line() {
        assert_eq!(decode(b"caf\xc3\xa9\nok\ncaf\xe9\n").err(), Some(3));
        assert_eq!(decode(b"\xff\xfea\0\n\0\0\xd8b\0").err(), Some(2));
        let wide = Vec::from_iter("\u{feff}一只红色的狐狸 — “在雪地里”\r\n".encode_utf16().flat_map(u16::to_le_bytes));
        assert!(decode(&wide).is_ok());
        assert_eq!(decode(&[&wide[..], b"a red circle\r\n"].concat()).err(), Some(2));
        assert_eq!(decode(&[b"a red circle\r\n", &wide[2..]].concat()).err().map(|line| line <= 2), Some(true));
    }
}
