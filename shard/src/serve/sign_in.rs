//! Finds the person whom a request's token names. Only a token that is new to the shard waits for a check.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use super::connection::Connection;
use crate::relay::Stop;
use crate::table::sign_in::{MAX_CHECK_WAIT, Person, TokenChecker, unchecked};
use crate::wire::http::request::RequestHead;
use crate::wire::token::Token;

/// `None` if the request is to be judged by its keys.
pub async fn find_person(
    connection: &mut Connection<'_>,
    checker: &dyn TokenChecker,
    head: &mut RequestHead,
    client: Option<IpAddr>,
) -> Result<Option<Arc<Person>>, Stop> {
    if let Some(line) = &connection.line {
        return Ok(line.person.clone());
    }
    let Some(token) = head.token.take() else { return Ok(None) };
    let shard = connection.shard;
    if shard.gateway.keys.load().lets_in(&head.keys) {
        return Ok(None);
    }
    let recalled = shard.passes.borrow().recall(&token.digest, checker.epoch(), SystemTime::now());
    let client = client.unwrap_or(connection.peer);
    match recalled {
        Some(person) => Ok(Some(person?)),
        None => Ok(Some(Box::pin(await_check(connection, checker, *token, client)).await?)),
    }
}

async fn await_check(
    connection: &mut Connection<'_>,
    checker: &dyn TokenChecker,
    Token { digest, text }: Token,
    client: IpAddr,
) -> Result<Arc<Person>, Stop> {
    let checked = connection.attend_unread(Instant::now() + MAX_CHECK_WAIT, checker.check(text, client)).await?;
    let Some(Ok(verdict)) = checked else { return Err(unchecked().into()) };
    let pass = verdict?;
    let person = Arc::clone(&pass.person);
    connection.shard.passes.borrow_mut().remember(digest, pass);
    Ok(person)
}
