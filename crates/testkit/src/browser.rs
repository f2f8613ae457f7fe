//! Headless Chromium, driven by WebDriver.

use crate::{eventually, free_port, http, tool, tools::Daemon};
use serde_json::{Value, json};
use std::{
    os::unix::{fs::MetadataExt, process::CommandExt},
    process::{Command, Stdio},
};
use tempfile::TempDir;

/// One tab.
pub struct Browser {
    url: String,
    driver: Daemon,
    _profile: TempDir,
}

impl Browser {
    /// Starts one, for which the name `elsewhere.test` leads to loopback, and no other name anywhere.
    pub async fn start() -> Self {
        let (port, bin, profile) =
            (free_port(), tool("chromium").join("bin"), TempDir::new().expect("a folder"));
        let mut command = Command::new(bin.join("chromedriver"));
        command.arg(format!("--port={port}")).process_group(0).stdout(Stdio::null()).stderr(Stdio::null());
        let mut flags = Vec::from_iter(
            "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update \
             --disable-sync --no-proxy-server"
                .split_whitespace()
                .map(str::to_owned),
        );
        flags.push(format!("--user-data-dir={}", profile.path().display()));
        flags.push(
            "--host-resolver-rules=MAP elsewhere.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into(),
        );
        // Chromium will not start as root with its sandbox.
        flags.extend(
            (profile.path().metadata().expect("the folder").uid() == 0).then(|| "--no-sandbox".into()),
        );
        let mut browser = Self {
            url: format!("http://127.0.0.1:{port}"),
            driver: Daemon(command.spawn().expect("chromedriver")),
            _profile: profile,
        };
        let options = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"binary": bin.join("chromium"), "args": flags}}}});
        let session = eventually(async || browser.try_post("session", &options).await).await;
        browser.url += &format!("/session/{}", session["sessionId"].as_str().expect("a session"));
        browser
    }

    async fn try_post(&self, route: &str, body: &Value) -> Result<Value, String> {
        let response = async {
            http().post(format!("{}/{route}", self.url)).body(body.to_string()).send().await?.text().await
        };
        let mut answer: Value =
            serde_json::from_str(&response.await.map_err(|error| error.to_string())?).expect("JSON");
        if answer["value"]["error"].is_null() { Ok(answer["value"].take()) } else { Err(answer.to_string()) }
    }

    /// Loads a page.
    pub async fn visit(&self, url: &str) {
        self.try_post("url", &json!({"url": url})).await.expect("a page");
    }

    /// The value of a JavaScript expression, awaited.
    pub async fn evaluate(&self, expression: &str) -> Value {
        self.try_post("execute/sync", &json!({"script": format!("return {expression}"), "args": []}))
            .await
            .expect("a value")
    }

    /// Waits until the page's text holds `wanted`.
    pub async fn shows(&self, wanted: &str) {
        eventually(async || {
            let text = self.evaluate("document.body.innerText").await;
            text.as_str()
                .is_some_and(|text| text.contains(wanted))
                .then_some(())
                .ok_or(format!("no `{wanted}` in {text}"))
        })
        .await;
    }

    /// Becomes a screen this wide, that prefers the `light` or the `dark` scheme.
    pub async fn emulate(&self, width: u32, scheme: &str) {
        let screen = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600});
        let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        for (command, params) in
            [("Emulation.setDeviceMetricsOverride", screen), ("Emulation.setEmulatedMedia", media)]
        {
            self.try_post("goog/cdp/execute", &json!({"cmd": command, "params": params}))
                .await
                .expect("an emulation");
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // The browser is in the driver's group.
        let _ = Command::new("bash").arg("-c").arg(format!("kill -KILL -- -{}", self.driver.0.id())).output();
    }
}
