//! Finds where a string ends (8259 §7). A prompt is nearly all strings, so this decides what reading one costs.

const BLOCK_BYTES: usize = 32;

/// Splits the string at the start of `json`, still escaped, from what follows it. `None` if it is not valid.
pub fn split_string(json: &[u8]) -> Option<(&[u8], &[u8])> {
    let inside = json.strip_prefix(b"\"")?;
    let mut end = 0;
    loop {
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
            [] | [0..=0x1f, ..] => return None,
            text => {
                let skipped = ordinary_blocks(text);
                let plain = text[skipped..].iter().position(|byte| matches!(byte, ..b' ' | b'"' | b'\\'))?;
                end += skipped + plain;
            }
        }
    }
}

/// The length of the leading blocks that hold only text and the usual escapes. Code and JSON have one of
/// those every few bytes, at which a search would stop.
fn ordinary_blocks(text: &[u8]) -> usize {
    let mut end = 0;
    while let Some(block) = text[end..].first_chunk::<{ BLOCK_BYTES + 1 }>() {
        // With no early exit, and with `&` and `|` in place of `&&` and `||`, this is vectorised.
        // As a `for` loop it takes 40% longer.
        let is_ordinary = (0..BLOCK_BYTES).fold(true, |is_ordinary, at| {
            let byte = block[at];
            let next = block[at + 1];
            let is_usual_escape = (next == b'"') | (next == b'n') | (next == b't');
            let may_follow = if byte == b'\\' { is_usual_escape } else { next != b'"' };
            is_ordinary & (byte >= b' ') & may_follow
        });
        if !is_ordinary {
            break;
        }
        end += BLOCK_BYTES;
    }
    // An escape that the last block cuts in two has been checked whole.
    end + usize::from(text[..end].ends_with(b"\\"))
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
