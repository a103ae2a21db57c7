//! The Hetzner Cloud API.

use std::sync::Arc;
use std::time::Duration;

use marline_api::Hetzner;
use marline_api::condition::Verdict;
use marline_model::balancer::{IGNORE_LABEL, hetzner_server};
use serde_json::{Value, json};

use super::provider::{Fault, FloatingIp, Id, Outcomes, Provider};

const PER_PAGE: &str = "50";
const MAX_PAGES: usize = 100;
const ACTIONS_PER_REQUEST: usize = 25;
/// The rate limit gains one request a second. Its reset header says when it is full again, which can be an hour off.
const REFILL: Duration = Duration::from_secs(1);
const TRIES_WHEN_LIMITED: usize = 4;

pub struct Api {
    agent: ureq::Agent,
    endpoint: String,
    selector: Option<String>,
    token: String,
}

/// A request that failed, with the API's code for why.
struct Refusal(String, Fault);

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        refusal.1
    }
}

fn fault(reason: &'static str, seconds: u64, message: String) -> Fault {
    Fault { verdict: Verdict::bad(reason, message), patience: Duration::from_secs(seconds) }
}

fn unexpected() -> Fault {
    fault("ProviderError", 10, "The answer is not that of Hetzner's API; check spec.hetzner.endpoint".into())
}

impl Api {
    pub fn new(settings: &Hetzner, token: &[u8]) -> Result<Self, Verdict> {
        let token =
            std::str::from_utf8(token).ok().map(str::trim).filter(|it| it.bytes().all(|byte| byte.is_ascii_graphic()));
        let token =
            token.ok_or_else(|| Verdict::bad("NoToken", "The token has spaces or characters that no token has"))?;
        #[expect(deprecated, reason = "the other provider needs a large C library, for post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = ureq::tls::TlsConfig::builder().unversioned_rustls_crypto_provider(Arc::new(provider)).build();
        let config = ureq::Agent::config_builder().tls_config(tls).timeout_global(Some(Duration::from_secs(10)));
        let config = config
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("marline/", env!("CARGO_PKG_VERSION")));
        Ok(Self {
            agent: config.build().new_agent(),
            endpoint: settings.endpoint.trim().trim_end_matches('/').into(),
            selector: settings.label_selector.clone().filter(|it| !it.trim().is_empty()),
            token: token.into(),
        })
    }

    fn send(&self, path: &str, query: &[(&str, &str)], body: Option<&Value>) -> Result<(u16, Value), ureq::Error> {
        let (url, bearer) = (format!("{}/{path}", self.endpoint), format!("Bearer {}", self.token));
        let response = match body {
            None => self.agent.get(url).query_pairs(query.iter().copied()).header("Authorization", bearer).call(),
            Some(body) => self
                .agent
                .post(url)
                .header("Authorization", bearer)
                .content_type("application/json")
                .send(body.to_string()),
        }?;
        Ok((
            response.status().as_u16(),
            serde_json::from_slice(&response.into_body().read_to_vec()?).unwrap_or_default(),
        ))
    }

    /// A GET, or with a body a POST.
    fn call(&self, path: &str, query: &[(&str, &str)], body: Option<&Value>) -> Result<Value, Refusal> {
        let mut result = self.send(path, query, body);
        for _ in 1..TRIES_WHEN_LIMITED {
            if matches!(result, Ok((429, _))) {
                std::thread::sleep(REFILL);
                result = self.send(path, query, body);
            }
        }
        match result {
            Ok((200..300, answer)) => Ok(answer),
            Ok((status, answer)) => Err(self.refusal(&answer["error"], &format!("HTTP status {status}"))),
            Err(error) => Err(Refusal(
                String::new(),
                fault("ProviderUnreachable", 5, self.quoted("Cannot reach Hetzner's API", &error.to_string())),
            )),
        }
    }

    /// The code decides, since one status stands for several.
    fn refusal(&self, error: &Value, otherwise: &str) -> Refusal {
        let code = error["code"].as_str().unwrap_or(otherwise);
        let (reason, seconds, what) = match code {
            "unauthorized" => {
                ("TokenRejected", 10, "Hetzner does not accept the token; put a valid one into the Secret")
            }
            "token_readonly" => ("TokenReadOnly", 10, "The token is read-only; put one that may write into the Secret"),
            "rate_limit_exceeded" => ("RateLimited", 2, "The project has used up its requests to Hetzner's API"),
            "locked" | "conflict" => ("Locked", 2, "Another action keeps the floating IP or its server busy"),
            _ => ("ProviderError", 10, "Hetzner's API reports an error"),
        };
        let said = [code].into_iter().chain(error["message"].as_str()).collect::<Vec<_>>().join(", ");
        Refusal(code.into(), fault(reason, seconds, self.quoted(what, &said)))
    }

    fn quoted(&self, what: &str, said: &str) -> String {
        format!("{what} ({:.200})", said.replace(&self.token, "...").replace(char::is_control, " "))
    }

    fn list(&self, path: &str, query: &[(&str, &str)]) -> Result<Vec<Value>, Fault> {
        let (mut all, mut page) = (Vec::new(), 1);
        for _ in 0..MAX_PAGES {
            let answer =
                self.call(path, &[query, &[("page", &page.to_string()), ("per_page", PER_PAGE)]].concat(), None)?;
            all.extend(answer[path].as_array().ok_or_else(unexpected)?.iter().cloned());
            let Some(next) = answer["meta"]["pagination"]["next_page"].as_u64() else { return Ok(all) };
            page = next;
        }
        Err(fault(
            "ProviderError",
            60,
            format!("Hetzner's list of {path} has more than {MAX_PAGES} pages; use a selector"),
        ))
    }
}

impl Provider for Api {
    fn floating_ips(&self) -> Result<Vec<FloatingIp>, Fault> {
        let read = |it: &Value| {
            let text = it["ip"].as_str()?;
            let prefix = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(Into::into)).ok()?;
            Some(FloatingIp {
                id: it["id"].as_u64()?,
                prefix,
                server: it["server"].as_u64(),
                blocked: it["blocked"] == true,
            })
        };
        let query: Vec<_> = self.selector.iter().map(|selector| ("label_selector", selector.as_str())).collect();
        let all = self.list("floating_ips", &query)?;
        all.iter().filter(|it| it["labels"][IGNORE_LABEL] != "true").map(|it| read(it).ok_or_else(unexpected)).collect()
    }

    fn server(&self, node: &str, provider_id: Option<&str>) -> Result<Id, Fault> {
        if let Some(id) = provider_id.and_then(hetzner_server) {
            return Ok(id);
        }
        let found = self
            .list("servers", &[("name", node)])?
            .iter()
            .find(|it| it["name"] == node)
            .and_then(|it| it["id"].as_u64());
        let remedy = "Rename the server, set the providerID, or leave the node out with spec.layer2[].nodeSelectors";
        found.ok_or_else(|| {
            fault(
                "ServerNotFound",
                10,
                format!("The project has no server named {node}, and that Node's providerID names none. {remedy}"),
            )
        })
    }

    fn assign(&self, ip: Id, server: Id) -> Result<Id, Fault> {
        let act = |action: &str, body| self.call(&format!("floating_ips/{ip}/actions/{action}"), &[], Some(&body));
        let answer = match act("assign", json!({"server": server})) {
            // The API's description lists this refusal, although it also says that an address can move at any time.
            Err(Refusal(code, _)) if code == "floating_ip_assigned" => act("unassign", json!({}))?,
            Err(Refusal(code, _)) if code == "not_found" => {
                return Err(fault(
                    "ServerNotFound",
                    10,
                    format!("The project has no server with the id {server}; check the Node's providerID"),
                ));
            }
            result => result?,
        };
        answer["action"]["id"].as_u64().ok_or_else(unexpected)
    }

    fn outcomes(&self, actions: &[Id]) -> Result<Outcomes, Fault> {
        let mut outcomes = Vec::new();
        for ids in actions.chunks(ACTIONS_PER_REQUEST) {
            let ids: Vec<_> = ids.iter().map(Id::to_string).collect();
            let answer = self.call("actions", &ids.iter().map(|id| ("id", id.as_str())).collect::<Vec<_>>(), None)?;
            for action in answer["actions"].as_array().ok_or_else(unexpected)? {
                let outcome = match action["status"].as_str() {
                    Some("running") => continue,
                    Some("success") => Ok(()),
                    _ => Err(self.refusal(&action["error"], "the action failed").1),
                };
                outcomes.push((action["id"].as_u64().ok_or_else(unexpected)?, outcome));
            }
        }
        Ok(outcomes)
    }
}
