//! Finds where a string ends (8259 §7). A prompt is nearly all strings, so this decides what reading one costs.

use wide::u8x32;

const BLOCK_BYTES: usize = 32;

/// Splits the string at the start of `json`, still escaped, from what follows it. `None` if it is not valid.
pub fn split_string(json: &[u8]) -> Option<(&[u8], &[u8])> {
    let inside = json.strip_prefix(b"\"")?;
    let mut end = 0;
    loop {
        end += ordinary_bytes(&inside[end..]);
        match &inside[end..] {
            [b'"', rest @ ..] => return Some((&inside[..end], rest)),
            [b'\\', b'u', rest @ ..] => {
                if !rest.get(..4)?.iter().all(u8::is_ascii_hexdigit) {
                    return None;
                }
                end += 6;
            }
            [b'\\', rest @ ..] => {
                unescape(*rest.first()?)?;
                end += 2;
            }
            _ => return None,
        }
    }
}

/// The length of the leading text, which ends at a quote, a control character or an escape. Most of the usual
/// escapes are passed over, since code and JSON have one every few bytes.
fn ordinary_bytes(text: &[u8]) -> usize {
    let mut end = 0;
    while let Some([block @ .., after]) = text[end..].first_chunk::<{ BLOCK_BYTES + 1 }>() {
        let bytes = u8x32::from_array(*block);
        let backslashes = equal(bytes, b'\\');
        let controls = bytes.min(u8x32::splat(0x1f)).simd_eq(bytes);
        let marks = (backslashes | controls | equal(bytes, b'"')).to_bitmask();
        if marks == 0 {
            end += BLOCK_BYTES;
            continue;
        }
        let letters = (equal(bytes, b'"') | equal(bytes, b'n') | equal(bytes, b't')).to_bitmask();
        let before_letters = letters >> 1 | u32::from(matches!(after, b'"' | b'n' | b't')) << 31;
        let escapes = backslashes.to_bitmask() & before_letters;
        // The first of two backslashes is a stop, so the second is never taken for the start of an escape.
        let stops = marks & !escapes & !(escapes << 1);
        if stops != 0 {
            return end + stops.trailing_zeros() as usize;
        }
        end += BLOCK_BYTES + (escapes >> 31) as usize;
    }
    end + text[end..].iter().take_while(|byte| !matches!(byte, ..b' ' | b'"' | b'\\')).count()
}

fn equal(bytes: u8x32, byte: u8) -> u8x32 {
    bytes.simd_eq(u8x32::splat(byte))
}

pub(super) fn unescape(letter: u8) -> Option<char> {
    Some(match letter {
        b'"' | b'\\' | b'/' => letter.into(),
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde::de::IgnoredAny;

    use super::*;

    #[test]
    fn a_string_ends_where_serde_json_says_whatever_lies_at_the_edge_of_a_block() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut valid = 0;
        let usual = ["a", "word ", "é", r"\n", r#"\""#];
        let odd = ["\"", "\\", r"\\", r"\u00e9", r"\u0", "\n", r"\r"];
        for _ in 0..20_000 {
            let mut json = String::from('"');
            for _ in 0..random.usize(..80) {
                let pieces = if random.u8(..20) == 0 { &odd[..] } else { &usual };
                json += pieces[random.usize(..pieces.len())];
            }
            json.extend((0..random.usize(..50)).map(|at| if at == 0 { '"' } else { ' ' }));
            let mut values = serde_json::Deserializer::from_str(&json).into_iter::<IgnoredAny>();
            let expected = values.next().unwrap().is_ok().then(|| values.byte_offset());
            assert_eq!(split_string(json.as_bytes()).map(|(inside, _)| inside.len() + 2), expected, "{json}");
            valid += usize::from(expected.is_some());
        }
        assert!((5_000..18_000).contains(&valid), "{valid}");
    }
}
