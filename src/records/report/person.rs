//! Who is behind a record's `user`.

use memchr::memmem;

/// Claude Code names its session there too. Its person is the account or, without one, the device.
pub fn person_in(user: &[u8]) -> &[u8] {
    let Some((device, account)) = as_json(user).or_else(|| as_joined(user)) else { return user };
    if account.is_empty() { device } else { account }
}

/// `{"device_id":"…","account_uuid":"…","session_id":"…"}`, whose end a record may have cut off.
fn as_json(user: &[u8]) -> Option<(&[u8], &[u8])> {
    if !user.starts_with(b"{") {
        return None;
    }
    let field = |opening: &str| Some(split(split(user, opening)?.1, "\"")?.0);
    Some((field(r#""device_id":""#)?, field(r#""account_uuid":""#)?))
}

/// `user_DEVICE_account_ACCOUNT_session_SESSION`, as its earlier versions wrote it.
fn as_joined(user: &[u8]) -> Option<(&[u8], &[u8])> {
    let (device, rest) = split(user.strip_prefix(b"user_")?, "_account_")?;
    let (account, _session) = split(rest, "_session_")?;
    Some((device, account))
}

fn split<'a>(text: &'a [u8], separator: &str) -> Option<(&'a [u8], &'a [u8])> {
    let start = memmem::find(text, separator.as_bytes())?;
    Some((&text[..start], &text[start + separator.len()..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_claude_codes_forms_are_shortened() {
        for (user, person) in [
            (r#"{"device_id":"d1","account_uuid":"","session_id":"s1"}"#, "d1"),
            (r#"{"device_id":"d1","account_uuid":"a1","session_id":"s"#, "a1"),
            ("user_d1_account__session_s2", "d1"),
            ("user_d2_account_a1_session_s3", "a1"),
        ] {
            assert_eq!(person_in(user.as_bytes()), person.as_bytes());
        }
        for user in ["", "ann@example.com", "user_7_session_2", r#"{"device_id":"d1","name":"ann"}"#] {
            assert_eq!(person_in(user.as_bytes()), user.as_bytes());
        }
    }
}
