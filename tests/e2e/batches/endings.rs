//! Batches that end early keep the results that they have, and give every other line an error.

use serde_json::json;

use super::client::*;
use crate::support::*;

#[track_caller]
fn assert_one_result_and_two_errors(client: &Client, id: &str, status: &str, code: &str) {
    let batch = client.await_end(id, status);
    assert_eq!(batch["request_counts"], json!({"total": 3, "completed": 1, "failed": 2}));
    let errors = client.results(&batch, "error");
    assert!(errors.iter().all(|error| error["error"]["code"] == code && error["response"].is_null()), "{errors:?}");
    let all = [client.results(&batch, "output"), errors].concat();
    assert_eq!((all.len(), distinct(&all, "custom_id").len()), (3, 3));
}

#[test]
fn a_cancel_stops_the_lines_in_flight() {
    let replica = Mock::start();
    let gateway = Gateway::start(&config(&[&replica.url], "max_in_flight = 1"));
    let client = Client::of(&gateway);
    let id = client.start(chats(3), json!({}));
    replica.next().answer();
    let mut open = replica.next();
    // The batch has its own hold on the input.
    let input = format!("/v1/files/{}", client.batch(&id)["input_file_id"].as_str().unwrap());
    assert_eq!(client.call("DELETE", &input, "").status(), 200);

    assert_eq!(client.cancel(&id).json()["status"], "cancelling");
    open.connection.expect_close();
    assert_one_result_and_two_errors(&client, &id, "cancelled", "batch_cancelled");
    assert_eq!(client.cancel(&id).json()["status"], "cancelled");
    assert!(replica.is_untouched());
}

#[test]
fn a_batch_expires_with_lines_that_its_quota_still_refuses() {
    let fleet = quick(1);
    let gateway = Gateway::start(&[&pool(&fleet.urls()), &tenant("a", "requests_per_minute = 1"), BATCHES].concat());
    let client = Client::of(&gateway);
    let id = client.start(chats(3), json!({"completion_window": "3s"}));
    assert_one_result_and_two_errors(&client, &id, "expired", "batch_expired");
    client.cancel(&id).expect_error(409, "batch_has_ended");
}

#[test]
fn revoking_its_key_fails_a_batch_and_leaves_its_results_to_the_tenant() {
    let replica = Mock::start();
    let with_key = |key| {
        let tenant = tenant(key, "").replace(&format!("[tenants.{key}]"), "[tenants.t]");
        [&pool(&[&replica.url]), &tenant, BATCHES, "max_in_flight = 1"].concat()
    };
    let gateway = Gateway::start(&with_key("old"));
    let id = Client { gateway: &gateway, key: "old" }.start(chats(3), json!({}));
    replica.next().answer();
    let mut open = replica.next();

    gateway.reload(&with_key("new"));
    open.connection.expect_close();
    let client = Client { gateway: &gateway, key: "new" };
    assert_one_result_and_two_errors(&client, &id, "failed", "invalid_api_key");
    assert_eq!(client.batch(&id)["errors"]["data"][0]["code"], "invalid_api_key");
    assert!(replica.is_untouched());
}
