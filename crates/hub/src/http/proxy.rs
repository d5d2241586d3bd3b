//! The proxy for a URL, by the rules of httpx, which `huggingface_hub` uses. ureq's own rules prefer `ALL_PROXY`, and
//! ignore the URL's scheme.

use ureq::Proxy;
use ureq::http::Uri;

/// `variable` reads the environment. An error names the variable but not its value, which may hold a password.
pub(super) fn for_uri(uri: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>, String> {
    let setting = |scheme: &str| {
        let lower = format!("{scheme}_proxy");
        let upper = lower.to_ascii_uppercase();
        [lower, upper].into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
    };
    if setting("no").is_some_and(|(_, list)| list.split(',').any(|entry| exempts(entry.trim(), uri))) {
        return Ok(None);
    }
    let Some((name, url)) = uri.scheme_str().and_then(setting).or_else(|| setting("all")) else { return Ok(None) };
    Proxy::new(&url).map(Some).map_err(|_| format!("{name} is not an HTTP or SOCKS proxy's URL"))
}

/// `example.com` covers that host and those under it; `.example.com` only those under it.
fn exempts(entry: &str, uri: &Uri) -> bool {
    let entry = entry.to_ascii_lowercase();
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_ascii_lowercase();
    let (scheme, place) = entry.split_once("://").unwrap_or(("all", &entry));
    let place = place.split('/').next().unwrap_or_default();
    let (name, port) = match place.rsplit_once(':') {
        Some((name, port)) if !name.contains(':') || name.ends_with(']') => (name, port.parse::<u16>().ok()),
        _ => (place, None),
    };
    let name = name.trim_start_matches('*').trim_matches(['[', ']']);
    let covers = |front: &str| front.is_empty() || front.ends_with('.') || name.starts_with('.');
    entry == "*"
        || (scheme == "all" || Some(scheme) == uri.scheme_str())
            && (port.is_none() || port == uri.port_u16())
            && !name.is_empty()
            && host.strip_suffix(name).is_some_and(covers)
}

#[cfg(test)]
mod tests {
    /// The host of the proxy that is chosen.
    fn chosen(url: &str, variables: &str) -> Option<String> {
        let variable =
            |name: &str| variables.split(' ').find_map(|pair| pair.strip_prefix(&format!("{name}=")).map(String::from));
        super::for_uri(&url.parse().unwrap(), variable).unwrap().map(|proxy| proxy.host().into())
    }

    #[test]
    fn the_schemes_own_proxy_comes_first_and_lower_case_wins() {
        for (url, variables, proxy) in [
            ("https://hub.test", "ALL_PROXY=socks5://all:1 HTTPS_PROXY=http://secure:1", Some("secure")),
            ("http://hub.test", "ALL_PROXY=socks5://all:1 HTTPS_PROXY=http://secure:1", Some("all")),
            ("https://hub.test", "HTTP_PROXY=plain:1", None),
            ("https://hub.test", "HTTPS_PROXY=upper:1 https_proxy=lower:1", Some("lower")),
        ] {
            assert_eq!(chosen(url, variables).as_deref(), proxy, "{url} with {variables}");
        }
        let faulty =
            super::for_uri(&"http://a".parse().unwrap(), |name| (name == "ALL_PROXY").then(|| "ftp://b".into()));
        assert!(faulty.unwrap_err().contains("ALL_PROXY"));
    }

    #[test]
    fn no_proxy_covers_a_host_and_those_under_it() {
        for (url, list, is_direct) in [
            ("https://hub.test", "a,hub.test", true),
            ("https://cdn.HUB.test", "hub.test", true),
            ("https://myhub.test", "hub.test", false),
            ("https://hub.test", ".hub.test", false),
            ("https://cdn.hub.test", ".hub.test", true),
            ("https://hub.test", "a,,*", true),
            ("https://hub.test:81", "hub.test:82,http://hub.test,", false),
            ("http://[::1]:81", "::1", true),
            ("http://127.0.0.1:81", "127.0.0.1:81", true),
        ] {
            assert_eq!(chosen(url, &format!("ALL_PROXY=p:1 NO_PROXY={list}")).is_none(), is_direct, "{url}, {list}");
        }
    }
}
