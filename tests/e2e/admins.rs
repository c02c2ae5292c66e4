//! Named admins, and TLS on the admin port.

use crate::support::*;

#[test]
fn a_viewer_only_reads_and_a_reload_takes_an_admins_key_away() {
    const TOKEN: &str = "sixteen-or-more-characters";
    let rest = format!("admin_token_env = 'TOKEN'\n{}{}", pool(&[""; 0]), admin("eve", "viewer"));
    let gateway = Gateway::start_with(&format!("{rest}{}", admin("ada", "admin")), expediter().env("TOKEN", TOKEN));
    assert!(gateway.order(&["key", "list"]).1.contains("give it as --token"));
    assert!(gateway.order(&["key", "list", "--token", "eve"]).0);
    assert!(gateway.order(&["reload", "--token", "eve"]).1.contains("admin:eve is a viewer"));
    gateway.must(&format!("reload --token {TOKEN}"));

    gateway.rewrite(&rest);
    assert!(gateway.must("reload --token ada").contains("removed admins.ada"));
    assert!(!gateway.order(&["key", "list", "--token", "ada"]).0);
}

#[test]
fn with_tls_the_admin_port_takes_only_commands_that_trust_its_certificate() {
    let gateway = Gateway::start(&pool(&[""; 0]));
    let folder = gateway.folder.path();
    let certify = |name: &str| {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        std::fs::write(folder.join(name), made.cert.pem()).unwrap();
        std::fs::write(folder.join("cert.pem"), made.cert.pem()).unwrap();
        std::fs::write(folder.join("key.pem"), made.signing_key.serialize_pem()).unwrap();
    };
    let reload = |authority: &str| {
        let address = format!("https://{}", gateway.admin);
        run(expediter().args(["reload", "--admin", &address, "--admin-ca-file"]).arg(folder.join(authority))).0
    };
    certify("first.pem");
    gateway.reload(&format!("[server.admin_tls]\ncert_file = 'cert.pem'\nkey_file = 'key.pem'\n{}", pool(&[""; 0])));
    assert!(gateway.order(&["reload"]).1.contains("write https://"));

    certify("second.pem");
    assert_eq!([reload("second.pem"), reload("first.pem")], [false, true]);
    assert_eq!([reload("first.pem"), reload("second.pem")], [false, true]);
}
