// The command line. CLI11 is slow to compile, so this file alone includes it.

#include <CLI/CLI.hpp>

#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "base/limits.h"
#include "base/text.h"
#include "bench/sections.h"
#include "cli/commands.h"
#include "link/trial.h"
#include "net/token.h"
#include "transport/transports.h"

namespace kvferry::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;

template <typename Named>
CLI::Validator one_of(const Named& choices) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.emplace_back(choice.name);
  return CLI::IsMember(names);
}

Device parse_device(const std::string& text) {
  if (text == "host") return Device::host();
  if (text == "cuda") return Device::cuda();
  constexpr std::string_view kPrefix = "cuda:";
  int index = -1;
  if (!text.starts_with(kPrefix) ||
      !CLI::detail::lexical_cast(text.substr(kPrefix.size()), index) || index < 0) {
    throw CLI::ValidationError("--device", text + " is not host, cuda or cuda:N");
  }
  return Device::cuda(index);
}

void add_device(CLI::App& command, std::optional<Device>& device, const std::string& description) {
  command
      .add_option_function<std::string>(
          "--device", [&](const std::string& text) { device = parse_device(text); }, description)
      ->type_name("host|cuda[:N]");
}

CLI::Option* add_seconds(CLI::App& command, const std::string& name, double& seconds,
                         const std::string& description) {
  return command.add_option(name, seconds, description)
      ->type_name("SECONDS")
      ->capture_default_str()
      ->check([](const std::string& text) {
        const double value = std::strtod(text.c_str(), nullptr);
        return value > 0 && value <= 86400 ? "" : text + " is not a time from 0 to 86400 s";
      });
}

void add_transfer_options(CLI::App& command, bench::Settings& settings) {
  add_device(command, settings.device, "Where the pools lie (default: the GPU if there is one)");
  command.add_option("--shape", settings.shapes, "Model shape")
      ->delimiter(',')
      ->check(one_of(bench::kShapes));
  command
      .add_option("--tokens", settings.tokens,
                  "Tokens in a request (default: 8192, or as many as fit)")
      ->check(CLI::Range(1, kMaxTokens).description(""));
  bench::Tuning& tuning = settings.tuning;
  command.add_option("--transport", tuning.transport, "The engine's transport")
      ->check(CLI::IsMember(transport_names()))
      ->capture_default_str();
  CLI::Option* ucx_tcp = command.add_flag("--tcp", tuning.tcp_only, "Use UCX, confined to TCP");
  command.add_flag("--tls", tuning.tls, "Use the transport tcp, encrypted")->excludes(ucx_tcp);
  command
      .add_option("--staging-bytes", tuning.staging_bytes,
                  "Staging memory of each rank, such as 256MiB (default: the engine's choice)")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(int64_t{0}, int64_t{1} << 40).description(""))
      ->type_name("SIZE");
  command
      .add_option("--max-sms", tuning.max_sms,
                  "Multiprocessors for one gather or scatter (default: the engine's choice)")
      ->check(CLI::Range(0, 65535).description(""));
  command.add_flag("--checksum", tuning.checksum, "Check every chunk from pages to pages");
  command.add_option("--compression", tuning.compression, "Lossless coding")
      ->check(CLI::IsMember({"auto", "off", "on"}))
      ->capture_default_str();
  command
      .add_option("--data", settings.data,
                  "Raw bf16 KV to fill the pools from, wherever compression is the subject")
      ->type_name("FILE");
  add_seconds(command, "--timeout", tuning.timeout_s, "The longest that one step may take");
}

void settle_transport(bench::Tuning& tuning) {
  if (!tuning.tcp_only && !tuning.tls) return;
  const std::string meant((tuning.tls ? bench::kTls : bench::kUcxTcp).transport);
  if (tuning.transport != "auto" && tuning.transport != meant) {
    throw CLI::ValidationError(tuning.tls ? "--tls" : "--tcp",
                               "it means --transport " + meant + ", not " + tuning.transport);
  }
  tuning.transport = meant;
}

void require_one_shape(const bench::Settings& settings) {
  if (settings.shapes.size() > 1) throw CLI::ValidationError("--shape", "give only one here");
}

void add_demo(CLI::App& app, bench::Settings& settings) {
  CLI::App& demo = *app.add_subcommand(
      "demo", "Move a request from a prefill to a decode process and verify every byte");
  add_transfer_options(demo, settings);
  demo.callback([&] {
    require_one_shape(settings);
    settle_transport(settings.tuning);
    run_demo(settings);
  });
}

void add_bench(CLI::App& app, bench::Settings& settings) {
  CLI::App& command =
      *app.add_subcommand("bench", "Measure copies and transfers, each beside its ceiling");
  CLI::Option* sections =
      command.add_option("--section", settings.sections, "What to measure (default: all)")
          ->delimiter(',')
          ->check(one_of(bench::kSections));
  add_transfer_options(command, settings);
  CLI::Option* config =
      command
          .add_option("--config", settings.config, "Take the shape from a Hugging Face config.json")
          ->type_name("FILE")
          ->excludes("--shape");
  command.add_option("--tp", settings.tp, "Measure one of so many tensor-parallel ranks of it")
      ->check(CLI::Range(1, 4096).description(""))
      ->needs(config);
  add_seconds(command, "--seconds", settings.seconds, "Timed work behind each figure");
  command
      .add_option("--link-gbps", settings.link_gbps,
                  "The rate to which loopback has been shaped, for the section \"link\"")
      ->check(CLI::Range(0.01, 1e4).description(""));
  CLI::Option* trace =
      command
          .add_option("--trace", settings.trace,
                      "Replay the \"input_length\" of each line of a JSON Lines file instead")
          ->type_name("FILE")
          ->excludes(sections)
          ->excludes("--tokens");
  command.add_option("--requests", settings.requests, "Replay only the first so many")
      ->check(CLI::Range(1, 1'000'000'000).description(""))
      ->needs(trace);
  command.add_flag("--json", settings.json, "Write JSON, and the table to standard error");
  command
      .add_option("--output", settings.output, "Keep JSON in a file, renewed after each section")
      ->type_name("FILE");
  command.callback([&] {
    if (settings.trace) require_one_shape(settings);
    settle_transport(settings.tuning);
    run_bench(settings);
  });
}

/// Never the token itself, which every user of the machine could read in the command line.
CLI::Option* add_token_file(CLI::App& command, std::string& token, std::string& token_file) {
  const auto take = [&](const std::string& path) {
    const std::vector<std::string> tokens = net::read_token_file(path);
    if (std::filesystem::is_regular_file(path)) {
      token_file = path;
    } else if (tokens.size() == 1) {
      token = tokens.front();  // a pipe has nothing more to give
    } else {
      throw CLI::ValidationError("--token-file", "several tokens need a regular file");
    }
  };
  return command
      .add_option_function<std::string>(
          "--token-file", take,
          "The fleet's tokens, one a line (default: KVFERRY_TOKEN, or KVFERRY_TOKEN_FILE)")
      ->type_name("FILE");
}

void add_coordinator(CLI::App& app, ServeOptions& options) {
  CLI::App& command =
      *app.add_subcommand("coordinator", "Pair offers with reservations until SIGINT or SIGTERM");
  command.add_option("--listen", options.coordinator.listen, "Port 0 takes a free one")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  add_token_file(command, options.coordinator.token, options.coordinator.token_file);
  command.add_flag("--insecure", options.coordinator.insecure,
                   "Listen beyond loopback without a token");
  command
      .add_option("--metrics", options.coordinator.metrics, "Serve /metrics, /healthz and /readyz")
      ->type_name("HOST:PORT");
  CLI::Option* etcd =
      command
          .add_option("--etcd", options.etcd.urls, "Stand by until elected through this cluster")
          ->type_name("URL")
          ->delimiter(',');
  command
      .add_option("--election", options.election, "The name that one fleet's coordinators share")
      ->capture_default_str()
      ->needs(etcd);
  command
      .add_option("--etcd-lease", options.etcd_lease_s, "How long a silent leader keeps its place")
      ->type_name("SECONDS")
      ->capture_default_str()
      ->check(CLI::Range(1.0, 3600.0).description(""))
      ->needs(etcd);
  const auto add_file = [&](const char* name, std::string& path, const char* description) {
    return command.add_option(name, path, description)
        ->type_name("FILE")
        ->check(CLI::Validator(CLI::ExistingFile).description(""))
        ->needs(etcd);
  };
  add_file("--cacert", options.etcd.ca_file,
           "Who signed etcd's certificate (default: the system's CAs)");
  CLI::Option* cert = add_file("--cert", options.etcd.cert_file, "A client certificate for etcd");
  cert->needs(add_file("--key", options.etcd.key_file, "That certificate's key")->needs(cert));
  command.callback([&] { run_coordinator(options); });
}

void add_status(CLI::App& app, StatusOptions& options) {
  CLI::App& command =
      *app.add_subcommand("status", "Show a fleet's rates, failures, nodes and requests");
  command.add_option("--coordinator", options.coordinator, "Whom to ask")
      ->type_name("HOST:PORT")
      ->required();
  command
      .add_option_function<std::string>(
          "--request", [&](const std::string& id) { options.query.request = id; },
          "Show one request, with all its pages")
      ->type_name("ID");
  command
      .add_option_function<std::string>(
          "--node", [&](const std::string& name) { options.query.node = name; },
          "Show only what concerns a rank, an instance, an address or a host")
      ->type_name("NAME");
  command.add_flag("--failed", options.query.failed, "Show only what has failed");
  command.add_flag("--all", options.all, "Do not cut the tables short");
  add_seconds(command, "--timeout", options.timeout_s, "How long to wait for the answer");
  add_token_file(command, options.token, options.token_file);
  CLI::Option* json = command.add_flag("--json", options.json, "Write JSON");
  command.add_flag("--watch", options.watch, "Keep the table up to date until interrupted")
      ->excludes(json);
  command.callback([&] { run_status(options); });
}

void add_doctor(CLI::App& app, DoctorOptions& options) {
  CLI::App& command =
      *app.add_subcommand("doctor", "Check this machine, try each path, and say what to mend");
  add_seconds(command, "--timeout", options.timeout_s, "The longest that one step may take");
  command.add_flag("--json", options.json, "Write JSON");
  command.callback([&] { run_doctor(options); });
}

template <typename Address>
CLI::Option* add_address(CLI::App& command, const std::string& name, Address& address,
                         const std::string& description) {
  const auto parse = [&address, name](const std::string& text) {
    try {
      address = net::Address::parse(text, "it");
    } catch (const std::invalid_argument& error) {
      throw CLI::ValidationError(name, error.what());
    }
  };
  return command.add_option_function<std::string>(name, parse, description)->type_name("HOST:PORT");
}

void add_link(CLI::App& app, LinkOptions& options) {
  CLI::App& command =
      *app.add_subcommand("link", "Try every path between this machine and another");
  link::Meeting& meeting = options.meeting;
  CLI::Option* listen = add_address(command, "--listen", meeting.address,
                                    "Wait for the other side, on this port and the next two");
  CLI::Option* connect =
      add_address(command, "--connect", meeting.address, "Dial the side that listens")
          ->excludes(listen);
  CLI::Option* token_file = add_token_file(command, meeting.token, meeting.token_file);
  command.add_flag("--insecure", meeting.insecure, "Go beyond loopback without a token");
  add_device(command, options.device, "The GPU to try, or none (default: the first, if any)");
  CLI::Option* wait = add_seconds(command, "--wait", options.wait_s,
                                  "For the other side to come (with --connect: 10)");
  command.add_flag("--json", options.json, "Write JSON, and the table to standard error");

  link::Agenda& agenda = options.agenda;
  for (CLI::Option* option :
       {add_address(command, "--advertise", meeting.advertise,
                    "What the other side dials, where ports are forwarded to this one"),
        command.add_option("--transport", agenda.transports, "Try only these, and require them")
            ->delimiter(',')
            ->check(CLI::IsMember(transport_names())),
        add_seconds(command, "--seconds", agenda.seconds, "Timed work behind each rate"),
        add_seconds(command, "--timeout", agenda.timeout_s, "The longest for one transfer"),
        command
            .add_option("--pool-bytes", agenda.pool_bytes,
                        "The most memory of each kind to fill (default: 1GiB)")
            ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
            ->check(CLI::Range(link::kLeastPoolBytes, int64_t{1} << 40).description(""))
            ->type_name("SIZE")}) {
    option->needs(listen);
  }
  command.callback([&options, listen, connect, token_file, wait] {
    if (listen->empty() && connect->empty()) {
      throw CLI::ValidationError("link", "begin on one machine with --listen 0.0.0.0:7710");
    }
    options.meeting.listens = connect->empty();
    if (!token_file->empty()) options.token_file = token_file->results().back();
    // The listening side is up by the time that its command is pasted.
    if (wait->empty() && listen->empty()) options.wait_s = 10;
    run_link(options);
  });
}

int fail(int status, const std::string& message) {
  std::fprintf(stderr, "kvferry: %s\n", printable(message).c_str());
  return status;
}

int run_command_line(int argc, char** argv) {
  CLI::App app("Moves KV caches from prefill to decode workers.", "kvferry");
  app.set_version_flag("--version", "kvferry " KVFERRY_VERSION);
  app.require_subcommand(0, 1);

  bench::Settings settings;
  ServeOptions coordinator;
  StatusOptions status;
  DoctorOptions doctor;
  LinkOptions link;
  add_demo(app, settings);
  add_bench(app, settings);
  add_coordinator(app, coordinator);
  add_status(app, status);
  add_doctor(app, doctor);
  add_link(app, link);
  app.add_subcommand("worker")->group("")->callback(run_worker);
  app.footer("The Python package adds `kvferry proxy`, which pairs prefill and decode servers.");

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    return fail(kMisused, std::string(error.what()) + "; see --help");
  }
  if (!app.get_subcommands().empty()) return 0;
  std::fputs(app.help().c_str(), stderr);
  return kMisused;
}

}  // namespace

std::vector<std::string> transport_names() {
  std::vector<std::string> names{"auto"};
  for (const auto& kind : transport::find_transports("auto")) names.emplace_back(kind.name);
  names.emplace_back(bench::kNccl.transport);  // which "auto" never takes
  return names;
}

}  // namespace kvferry::cli

int main(int argc, char** argv) {
  try {
    return kvferry::cli::run_command_line(argc, argv);
  } catch (const std::exception& error) {
    return kvferry::cli::fail(kvferry::cli::kFailed, error.what());
  }
}
